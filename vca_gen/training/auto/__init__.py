"""The automatic plan: its rules, and its summary in words."""
