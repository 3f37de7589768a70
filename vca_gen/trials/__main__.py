"""Answers trials over a pipe until it closes. selfcheck/worker.py starts it."""

import gc
import json
import math
import signal
import sys
from multiprocessing.connection import Connection

import torch

from vca_gen.runtime.plugins import load_plugin
from vca_gen.selfcheck.paths import Finding, Trial
from vca_gen.trials.blocks import try_blocks
from vca_gen.trials.step import try_step


def run_trial(trial: Trial, device: torch.device) -> Finding:
    # Dynamo allows each function only a few variants, and every candidate is another.
    torch.compiler.reset()
    gc.collect()
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()
        return try_blocks(trial, device) if trial.scope == "blocks" else try_step(trial, device)
    except Exception as error:  # Any failure at all is a finding.
        cause = getattr(error, "inner_exception", error)  # The compiler wraps the error that says what is wrong.
        return Finding(
            problem=f"it failed ({type(cause).__name__}: {' '.join(str(cause).split())[:200]})", lasting=False
        )


def serve(channel: Connection, device: str, threads: int, plugins: list[str]) -> None:
    torch.set_num_threads(threads)
    for plugin in plugins:
        load_plugin(plugin)
    while True:
        seconds, trial = json.loads(channel.recv_bytes())
        # Should the parent be killed meanwhile, this still ends a trial that hangs.
        signal.alarm(math.ceil(seconds) + 10)
        channel.send_bytes(run_trial(Trial.parse(trial), torch.device(device)).model_dump_json().encode())
        signal.alarm(0)


if __name__ == "__main__":
    gc.freeze()  # Spares the collections between trials a walk through all of torch.
    serve(Connection(int(sys.argv[1])), **json.loads(sys.argv[2]))
