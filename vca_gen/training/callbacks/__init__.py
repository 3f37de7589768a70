"""All that a run does between its steps and after the last, one file for each."""
