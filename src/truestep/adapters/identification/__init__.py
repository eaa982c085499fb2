"""`truestep.identify`: which rule and dialect a black box follows."""
