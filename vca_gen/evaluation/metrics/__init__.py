"""Feature extractors and the distances between sets of features."""
