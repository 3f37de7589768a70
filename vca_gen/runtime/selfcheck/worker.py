"""Runs trials in another process, since a bad access or a failed capture spoils a process's CUDA context for good."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch

from vca_gen.runtime.errors import first_line
from vca_gen.runtime.plugins import load_plugin, loaded_plugins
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
    """The subprocess that runs trials. It starts at the first trial, and restarts after any that finds a problem."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Connection

    def _start(self) -> subprocess.Popen[bytes]:
        self._channel, theirs = Pipe()
        self._output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (this is the context)
        self.enter_context(self._channel)
        device = self._device
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        setup = {"device": str(device), "threads": torch.get_num_threads(), "plugins": list(loaded_plugins())}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), json.dumps(setup)],
                stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output, pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, start_new_session=True,
            )  # fmt: skip
        self.callback(self._stop, process)
        return process

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._process = None
        # The whole group, since the compiler has workers of its own. A process stuck in a driver may never end.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(30)

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        with suppress(subprocess.TimeoutExpired):
            if process.wait(10) < 0:
                return signal.strsignal(-process.returncode) or f"signal {-process.returncode}"
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2][:200] or "no message"

    def _ask(self, trial: Trial) -> Finding:
        process = self._process = self._process or self._start()
        try:
            self._channel.send((SECONDS_A_TRIAL, trial))
            if not self._channel.poll(SECONDS_A_TRIAL):
                return Finding(problem=f"it did not finish in {SECONDS_A_TRIAL:g} seconds", timed_out=True)
            return self._channel.recv()
        except (EOFError, ConnectionError):
            return Finding(problem=f"it crashed ({self._cause_of_death(process)})", lasting=False)

    def run(self, trial: Trial) -> Finding:
        try:
            finding = self._ask(trial)
        except OSError as error:
            finding = Finding(problem=f"its trial could not start ({first_line(error)})", lasting=False)
        if finding.problem:
            self.close()
        return finding


def _serve(channel: Connection, device: str, threads: int, plugins: list[str]) -> None:
    """The worker's own side: it answers the trials that its parent sends, until their private pipe closes."""
    torch.set_num_threads(threads)
    for plugin in plugins:
        load_plugin(plugin)
    gc.freeze()  # Spares the collections between trials a walk through all of torch.
    while True:
        seconds, trial = channel.recv()
        # Should the parent be killed meanwhile, this still ends a trial that hangs.
        signal.alarm(math.ceil(seconds) + 10)
        channel.send(trial.run(torch.device(device)))
        signal.alarm(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), **json.loads(sys.argv[2]))
