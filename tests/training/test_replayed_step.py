"""The step is fit to be replayed, as far as a CPU can show. test_gpu.py has the real graphs."""

import pytest
import replayed_step
import torch
from helpers import final_state, in_own_process, logged, same_bits, train, train_arguments

FLAGS = ["--log-every", 1, "--lr-schedule", "cosine", "--decay-steps", 8, "--warmup-steps", 3, "--max-grad-norm", 0.5]
FLAGS += ["--micro-batch-size", 3, "--attention", "softmax"]


def assert_alike(run, other):
    assert torch.allclose(torch.tensor(logged(run)), torch.tensor(logged(other)), rtol=1e-4)
    ours, theirs = final_state(run), final_state(other)
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-4) for name in ours)


@pytest.mark.parametrize("model", ["DiT-Nano/4", "SiT-Nano/4"])
@pytest.mark.slow
def test_a_replay_follows_the_schedule_fresh_noise_accumulation_and_a_resume(data, tmp_path, monkeypatch, model):
    eager = train(data, tmp_path / "eager", *FLAGS, "--max-steps", 8, model=model)
    train(data, tmp_path / "replayed", *FLAGS, "--max-steps", 2, model=model)
    replayed_step.install(monkeypatch.setattr)
    assert_alike(train(data, tmp_path / "replayed", *FLAGS, "--max-steps", 8, model=model), eager)


STATEFUL = """
import os, torch, vca_gen
from vca_gen.training import train

@vca_gen.register_attention("centred")
class Centred(vca_gen.ProjectedMixer):
    def __init__(self, site, options):
        super().__init__(site.dim, site.num_heads)
        self.register_buffer("mean", torch.zeros(site.dim))

    def mix(self, qkv, grid):
        self.mean.lerp_(self.values(qkv).detach().mean((0, 1)), 0.5)
        return self.values(qkv) - self.mean

def run_loop(trainer, *others, run_loop=train.run_loop):
    run_loop(trainer, *others)
    torch.save(trainer.model.state_dict(), f"rank-{os.environ['RANK']}.pt")

train.run_loop = run_loop
"""


@pytest.mark.slow
def test_two_ranks_average_their_gradients_between_the_two_halves(data, tmp_path):
    arguments = train_arguments(data, "two", *FLAGS, "--max-steps", 8, "--plugin", replayed_step.__file__)
    assert ", graphed" in in_own_process(*arguments, ranks=2)
    assert_alike(tmp_path / "two", train(data, tmp_path / "one", *FLAGS, "--max-steps", 8))


@pytest.mark.slow
def test_two_graphed_ranks_share_muon_s_work_and_a_mixer_s_buffers(data, tmp_path):
    (tmp_path / "stateful.py").write_text(STATEFUL)
    flags = ["--plugin", replayed_step.__file__, "--plugin", "stateful.py", "--attention", "centred", "--max-steps", 5]
    flags += ["--optimizer", "muon", "--model-options", "depth=1"]
    assert ", graphed" in in_own_process(*train_arguments(data, "two", *flags), ranks=2)
    first, second = (torch.load(f"rank-{rank}.pt") for rank in (0, 1))
    assert same_bits(first, second) and first["blocks.0.attn.mean"].any()
