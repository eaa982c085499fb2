"""The `truestep` command, with one file for each subcommand."""
