"""Kills a training run again and again, and checks that it ends as a run left alone does.

Run it as `python tests/kill_drill.py 50`. Every third kill waits for a save to be under way.
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from helpers import ENDLESS, final_state, logged, same_bits, train_arguments, write_images

from vca_gen.commands.main import main
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.weights.native import checkpoints_in, step_of


def fork(arguments):
    """A fork spares each attempt the seconds that importing torch takes."""
    if child := os.fork():
        return child
    with open(os.devnull, "w") as sys.stderr:
        os._exit(main([str(word) for word in arguments]))


def newest_step(run):
    return max(map(step_of, checkpoints_in(run / "checkpoints")), default=0)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the run made no progress"
        time.sleep(0.0005)


def kill_once(arguments, run, number, chance):
    """Returns whether a half-written file was left behind."""
    before, folder = newest_step(run), run / "checkpoints"
    stale, started = set(folder.glob(".*")), time.monotonic()
    child = fork(arguments)
    try:
        if number % 3 == 2:
            time.sleep(chance.uniform(0, 0.4))  # It may still be starting.
        else:
            wait_until(lambda: newest_step(run) > before)
            time.sleep(chance.uniform(0, min(0.2, time.monotonic() - started)))
        if number % 3 == 1:
            wait_until(lambda: set(folder.glob(".*")) - stale)
        seen = newest_step(run)
    finally:
        os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert newest_step(run) >= seen
    for path in checkpoints_in(folder):
        Checkpoint.read(path)
    return bool(set(folder.glob(".*")) - stale)


def drill(folder, kills):
    data, run, chance = write_images(folder / "data", {"a": 10, "b": 11}), folder / "killed", random.Random(0)
    flags = ["--log-every", 3, "--ckpt-every", 25, "--warmup-steps", 10]
    endless = train_arguments(data, run, *flags, *ENDLESS, "--save-every-minutes", 0.001)
    during_a_save = sum(kill_once(endless, run, number, chance) for number in range(kills))
    steps = newest_step(run) + 5
    for name in ("killed", "alone"):
        assert os.waitpid(fork(train_arguments(data, folder / name, *flags, "--max-steps", steps)), 0)[1] == 0
    assert same_bits(final_state(run), final_state(folder / "alone"))
    assert logged(run) == logged(folder / "alone")
    assert not list((run / "checkpoints").glob(".*"))
    print(f"{kills} kills, {during_a_save} during a save, over {steps} steps: the same bits and the same losses")


if __name__ == "__main__":
    import accelerate.tracking  # noqa: F401 (imported once, for every fork)
    import matplotlib.figure  # noqa: F401

    import vca_gen.commands.verbs  # noqa: F401

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        drill(Path(scratch), int(sys.argv[1]))
