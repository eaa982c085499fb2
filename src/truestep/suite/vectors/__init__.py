"""Cases with their allowed intervals, for use with no Python. docs/protocol.md has the format."""
