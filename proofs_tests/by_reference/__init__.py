"""Holds the verdicts on each built-in op against those on its plain torch reference."""
