"""A run's index.html."""
