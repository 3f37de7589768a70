"""The self-check's decisions on a CPU: with planted kernels that are wrong, slow, crashing or hanging, and ours."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK_INTERPRETER,
    ROOT,
    cli,
    final_state,
    finish,
    nano,
    same_bits,
    start,
    torchrun,
    train,
    train_arguments,
)

from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.ops import backend
from vca_gen.runtime import plugins
from vca_gen.selfcheck import machine, worker
from vca_gen.selfcheck.decide import self_check
from vca_gen.selfcheck.paths import FastPath, FastPathConfig, Finding, Job, Trial
from vca_gen.training.speed import SpeedConfig

PLANTED = ["--plugin", ROOT / "tests" / "selfcheck" / "planted_kernels.py", "--attention", "planted", "--no-compile"]
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return lambda ways: monkeypatch.setenv("PLANTED", ways)


def starts(run):
    return [json.loads(line) for line in Path(run, "starts.jsonl").read_text().splitlines()]


def test_a_run_takes_the_one_good_kernel_and_checks_only_once(data, plant):
    plant("wrong-gradient slow good")
    first = finish(start(*train_arguments(data, "run", *PLANTED, "--max-steps", 2)))
    assert "trying the planted kernel (slow)" in first and "planted: triton (good)" in first
    again = finish(start(*train_arguments(data, "run", *PLANTED, "--max-steps", 3)))
    assert "trying" not in again
    assert [(line["step"], line["tiles"]) for line in starts("run")] == [
        (0, {"planted": "good"}),
        (2, {"planted": "good"}),
    ]


def test_a_run_outlives_every_bad_kernel_and_says_why_in_one_line(data, plant):
    plant("crashing wrong racing slow")
    output = finish(start(*train_arguments(data, "run", *PLANTED, "--max-steps", 2)))
    (line,) = [line for line in output.splitlines() if "Going without the planted kernel" in line]
    for reason in ("crashed (Segmentation fault)", "gets the output wrong", "gave different results", "is slower"):
        assert reason in line
    assert starts("run")[0]["tiles"] == {} and starts("run")[0]["left_out"]["the planted kernel"] in line
    finish(start(*train_arguments(data, "plain", *PLANTED, "--max-steps", 2, "--backend", "reference")))
    assert same_bits(final_state(Path("run")), final_state(Path("plain")))


def test_ranks_agree_when_a_kernel_fails_on_one_of_them(data, plant):
    plant("raising-on-odd-batches")
    arguments = train_arguments(data, "run", *PLANTED, "--max-steps", 2, "--global-batch-size", 5)
    output = finish(start(*arguments, launcher=torchrun(2)))
    # Rank 0 has two images and finds the kernel right and faster. Rank 1 has three.
    (own,) = (json.loads(path.read_text()) for path in machine.findings_folder().iterdir())
    assert own["trial"]["job"]["batch"] == 2 and own["finding"]["problem"] is None
    assert "it failed (RuntimeError: out of shared memory)" in output and starts("run")[0]["tiles"] == {}


def job_of(attention="vca", **changes):
    model = ModelConfig.parse(shape_of("SiT-Nano/2") | {"input_size": 8, "depth": 1, "attention": attention})
    return Job(**{"model": model, "training": True, "precision": "fp32", "batch": 2} | changes)


def test_a_hanging_kernel_is_killed_and_the_next_trial_starts_afresh(plant, monkeypatch):
    plant("hanging good")
    monkeypatch.setattr(plugins, "_LOADED", {str(PLANTED[1]): ""})
    # Only the other process knows the planted mixer, so its name is put in unchecked.
    model = job_of().model.model_copy(update={"attention": "planted", "attention_options": {"planted": {}}})
    job = job_of().model_copy(update={"model": model})

    def trial(way, scope="blocks"):
        return Trial(scope=scope, job=job, base=FastPath(), candidate=FastPath(tiles={"planted": way}))

    with worker.Worker(CPU) as trials:
        assert trials.run(trial("good")).problem is None
        process = trials._process
        with monkeypatch.context() as patch:
            patch.setattr(worker, "SECONDS_A_TRIAL", 1)
            assert trials.run(trial("hanging")) == Finding(problem="it did not finish in 1 seconds", timed_out=True)
        assert process.poll() is not None
        assert "cannot take NaN" in trials.run(trial("failing-in-a-whole-step", "step")).problem


def test_our_kernels_are_found_right_in_half_precision(plant, monkeypatch):
    monkeypatch.setattr(plugins, "_LOADED", {str(QUICK_INTERPRETER): ""})
    job = job_of(precision="fp16")
    with worker.Worker(CPU) as trials:
        for tiles in ({"VCA": "joined"}, {"adaLN": "two-rows"}):
            trial = Trial(scope="blocks", job=job.replace(batch=1), base=FastPath(), candidate=FastPath(tiles=tiles))
            finding = trials.run(trial)
            assert finding.problem is None and 0 < finding.error_share < 0.7


def test_doctor_reports_a_machine_with_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("compiled").absolute()))
    cli("doctor", "--config", "sit-s-2", "--model", "SiT-Nano/8", "--batch-size", 2, "--jobs", "sample")
    report = capsys.readouterr().out
    assert torch.__version__ in report and "Sampling SiT-Nano/8" in report
    assert "Going without compilation: it failed" in report and "no-such-compiler" in report
    assert "Verdict: not compiled, not graphed, no kernels." in report


class Card:
    """Stands in for the worker on a GPU: each part of a path takes a set share of the time, or has a problem."""

    def __init__(self, monkeypatch, shares):
        self.shares, self.trials = shares, []
        monkeypatch.setattr(worker.Worker, "run", lambda _, trial: self.run(trial))
        monkeypatch.setattr(machine, "describe_machine", lambda _: {"device": self.name})
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        self.name = "one card"

    def parts(self, path, scope):
        named = [name for name in ("compile", "cuda_graph") if getattr(path, name)] + list(path.tiles.values())
        return [self.shares.get((name, scope), self.shares.get(name, 1.1)) for name in named]

    def run(self, trial):
        self.trials.append(trial)
        base, candidate = (self.parts(path, trial.scope) for path in (trial.base, trial.candidate))
        if problems := [part for part in candidate if isinstance(part, Finding)]:
            return problems[0]
        return Finding(base_ms=30 * torch.tensor(base).prod().item(), ms=30 * torch.tensor(candidate).prod().item())


GOOD = {"compile": 0.6, "cuda_graph": 0.5, "joined": 0.9, "by-phase": 0.8, "four-rows": 0.95}
BEST = {"VCA": "by-phase", "adaLN": "four-rows"}
BROKEN = Finding(problem="it broke")


@pytest.mark.parametrize(
    ("changes", "flags", "all_reduce_ms", "expected"),
    [
        ({}, {}, 0, FastPath(compile=True, cuda_graph=True, tiles=BEST)),
        ({}, {}, 2, FastPath(compile=True, cuda_graph=True, tiles=BEST)),
        ({}, {}, 40, FastPath(compile=True, tiles=BEST)),
        ({"compile": BROKEN}, {}, 0, FastPath(cuda_graph=True, tiles=BEST)),
        ({"cuda_graph": BROKEN, "four-rows": 1.2}, {}, 0, FastPath(compile=True, tiles={"VCA": "by-phase"})),
        ({"by-phase": BROKEN}, {}, 0, FastPath(compile=True, cuda_graph=True, tiles=BEST | {"VCA": "joined"})),
        ({("by-phase", "step"): BROKEN}, {}, 0, FastPath(compile=True, cuda_graph=True)),
        ({("compile", "step"): BROKEN}, {}, 0, FastPath()),
        ({"compile": 3}, {"compile": True, "cuda_graph": False}, 0, FastPath(compile=True, tiles=BEST)),
        ({}, {"backend": "reference"}, 0, FastPath(compile=True, cuda_graph=True, backend="reference")),
    ],
)
def test_what_is_right_and_faster_is_kept(monkeypatch, changes, flags, all_reduce_ms, expected):
    Card(monkeypatch, GOOD | changes)
    verdict = self_check(job_of(precision="bf16"), FastPathConfig(**flags), GPU, all_reduce_ms=all_reduce_ms)
    assert verdict.path == expected
    if not flags:
        assert bool(verdict.left_out) != (expected.compile and expected.cuda_graph and len(expected.tiles) == 2)


def test_findings_are_kept_for_a_card_and_shape_unless_they_may_pass(monkeypatch):
    card = Card(monkeypatch, GOOD | {"joined": Finding(problem="the card was busy", lasting=False)})

    def trials_run(afresh=False, **changes):
        card.trials.clear()
        self_check(job_of(**{"precision": "bf16"} | changes), FastPathConfig(), GPU, afresh=afresh)
        return len(card.trials)

    assert [trials_run(), trials_run(), trials_run(afresh=True)] == [8, 1, 8]
    for path in machine.findings_folder().iterdir():
        path.write_text(path.read_text().replace('"problem": null', '"problem": "damage"'))
    assert [trials_run(), trials_run(batch=3), trials_run(precision="fp16")] == [8, 8, 8]
    card.name = "another card"
    assert trials_run() == 8


def test_a_time_out_is_tried_again_after_a_day(monkeypatch):
    card = Card(monkeypatch, GOOD | {"joined": Finding(problem="it did not finish", timed_out=True)})
    for age, expected in ((0, 8), (3600, 8), (100_000, 9)):
        for path in machine.findings_folder().glob("*"):
            os.utime(path, (time.time() - age,) * 2)
        self_check(job_of(precision="bf16"), FastPathConfig(), GPU)
        assert len(card.trials) == expected


def test_only_a_long_job_on_a_gpu_is_checked(data):
    job = SpeedConfig(precision="bf16").job(ModelConfig.parse(shape_of("DiT-S/2")), 32, GPU)
    assert job.repays_checking(32 * 400_000, GPU) and not job.repays_checking(32 * 100, GPU)
    assert not job.repays_checking(32 * 400_000, CPU)
    sampling = job.replace(training=False, batch=128)
    assert sampling.repays_checking(50_000 * 250, GPU) and not sampling.repays_checking(16 * 250, GPU)
    assert starts(train(data, Path("run"), "--max-steps", 1))[0]["compile"] is False
    assert not machine.findings_folder().exists()


def test_auto_runs_no_kernel_that_was_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    model = nano()
    backend.set_backend(model, "auto", {"adaLN": "two-rows"})
    described = backend.describe_backend(model, GPU, torch.bfloat16)
    assert described == "adaLN: triton (two-rows); VCA: reference (no self-check chose the kernel)"
