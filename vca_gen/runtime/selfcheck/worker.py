"""Runs trials in another process, since a bad access or a failed capture spoils a process's CUDA context for good."""

import faulthandler
import gc
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import torch

from vca_gen.runtime.errors import first_line
from vca_gen.runtime.plugins import load_plugin, loaded_plugins
from vca_gen.runtime.progress import progress
from vca_gen.runtime.selfcheck.speedups import Finding, Trial

SECONDS_A_TRIAL = 300


def run_in_this_process(trial: Trial, device: torch.device) -> Finding:
    """Runs a trial without a worker, for a GPU in exclusive-process mode."""
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            return trial.run(device)
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


class Worker(ExitStack):
    """The subprocess that runs trials. It starts at the first trial, and restarts after any that finds a problem.

    Trials go to it on its standard input, and findings come back on its standard output.
    """

    def __init__(self, device: torch.device, deadline: float = math.inf) -> None:
        """No trial lasts beyond `deadline`, which is by `time.monotonic`."""
        super().__init__()
        self._device, self.deadline = device, deadline
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (this is the context)
        device = self._device
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        setup = {"device": str(device), "threads": torch.get_num_threads(), "plugins": list(loaded_plugins())}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps(setup)],  # -P keeps the working folder off its path.
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )  # fmt: skip
        self.callback(self._stop, process)
        return process

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._process, family = None, []
        with suppress(psutil.Error):
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)  # The compiler has workers of its own.
        process.kill()
        for each in family:
            with suppress(psutil.Error):
                each.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver may never end.
            process.wait(30)

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        with suppress(subprocess.TimeoutExpired):
            if process.wait(10) < 0:
                return signal.strsignal(-process.returncode) or f"signal {-process.returncode}"
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2][:200] or "no message"

    def _ask(self, trial: Trial, seconds: float) -> Finding:
        process = self._process = self._process or self._start()
        answers: list[Finding] = []

        def exchange() -> None:
            assert process.stdin and process.stdout
            with suppress(OSError, ValueError):
                pickle.dump((seconds, trial), process.stdin)
                process.stdin.flush()
                answers.append(Finding.model_validate_json(process.stdout.readline()))

        waiting, end = threading.Thread(target=exchange, daemon=True), time.monotonic() + seconds
        waiting.start()
        with progress(desc="self-check", unit=" seconds") as bar:
            while waiting.is_alive() and time.monotonic() < end:
                waiting.join(1)
                bar.update()
        if waiting.is_alive():
            problem = f"it did not finish in {seconds:.0f} seconds"
            return Finding(problem=problem, timed_out=True, lasting=seconds == SECONDS_A_TRIAL)
        return (
            answers[0] if answers else Finding(problem=f"it crashed ({self._cause_of_death(process)})", lasting=False)
        )

    def run(self, trial: Trial) -> Finding:
        try:
            finding = self._ask(trial, min(SECONDS_A_TRIAL, self.deadline - time.monotonic()))
        except OSError as error:
            finding = Finding(problem=f"its trial could not start ({first_line(error)})", lasting=False)
        if finding.problem:
            self.close()
        return finding


def _serve(device: str, threads: int, plugins: list[str]) -> None:
    """The worker's own side: it answers the trials that its parent sends, until their private pipe closes."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not mix with the findings.
    torch.set_num_threads(threads)
    for plugin in plugins:
        load_plugin(plugin)
    gc.freeze()  # Spares the collections between trials a walk through all of torch.
    while True:
        seconds, trial = pickle.load(sys.stdin.buffer)
        # Should the parent be killed meanwhile, this still ends a trial that hangs.
        faulthandler.dump_traceback_later(seconds + 10, exit=True)
        print(trial.run(torch.device(device)).model_dump_json(), file=answers, flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(**json.loads(sys.argv[1]))
