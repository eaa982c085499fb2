"""How far a conforming implementation may be from the true value, and the verdict."""
