"""Processes, seeds, files, errors and devices: what every other package stands on."""
