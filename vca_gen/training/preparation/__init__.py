"""The work that a run may do before its first step."""
