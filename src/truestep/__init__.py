"""Is my training step right?"""
