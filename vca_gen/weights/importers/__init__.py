"""Readers of other tools' weight files."""
