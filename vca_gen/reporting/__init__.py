"""Turns results and run folders into a table and curves for a paper."""
