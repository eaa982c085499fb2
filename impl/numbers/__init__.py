"""The dtypes that arrays are stored and computed in, and conversion between them. Internal."""
