"""`vca-gen report`: results and runs as one table and its curves."""
