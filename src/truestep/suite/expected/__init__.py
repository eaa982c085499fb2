"""A user's file of the rows that are known not to pass, which lets a check gate their CI."""
