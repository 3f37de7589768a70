"""Files: whole writes, locks, digests, downloads, and the rule for what a job may replace."""
