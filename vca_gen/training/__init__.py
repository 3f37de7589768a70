"""The training run: its loop, step, checkpoints and logs."""
