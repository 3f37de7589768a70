"""Benchmarks, paired comparisons, contrast maps and the demo."""
