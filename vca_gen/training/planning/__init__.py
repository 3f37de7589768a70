"""From a command's settings to a checked plan of the run. Nothing here writes a file."""
