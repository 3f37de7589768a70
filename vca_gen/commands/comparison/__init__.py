"""Trains and scores variants side by side, on the same data and seeds."""
