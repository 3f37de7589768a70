"""Writers of exports, in our layout and in others, with their README and their upload."""
