"""The `truestep` command."""
