"""The noise engine: what the admitted roundings really do, measured by runs on random grids."""
