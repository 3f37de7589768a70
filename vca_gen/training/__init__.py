"""The training run: its plan, loop, step, loss, optimisers, checkpoints and monitors."""

from vca_gen.training import muon  # noqa: F401 (it registers itself)
