"""Trains and scores variants side by side, under the same conditions."""
