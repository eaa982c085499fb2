"""Small transformers models, with faults and correct rewrites of their layers and loops.

Nothing here imports truestep: the faults were written without sight of what judges them.
"""
