"""A first look at a set as a whole, before the long work."""
