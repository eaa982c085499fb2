"""Cases with their allowed intervals, for use with no Python. docs/formats.md has the format."""
