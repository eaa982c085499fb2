"""What every layer shares: formats, profiles, options, op signatures and errors."""
