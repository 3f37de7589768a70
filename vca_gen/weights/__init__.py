"""Self-describing weight files, and importers for other people's."""
