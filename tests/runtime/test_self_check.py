"""The self-check's decisions on a CPU: with planted kernels that are wrong, slow, crashing or hanging, and ours."""

import json
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    H100,
    QUICK_INTERPRETER,
    ROOT,
    T4,
    TINY,
    cli,
    final_state,
    in_own_process,
    nano,
    same_bits,
    train,
    train_arguments,
)

from vca_gen import Pipeline
from vca_gen.attention import backend
from vca_gen.attention.kernels import linear
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.models.trials import ModelJob
from vca_gen.runtime import plugins
from vca_gen.runtime.selfcheck import decide, findings, worker
from vca_gen.runtime.selfcheck.decide import self_check
from vca_gen.runtime.selfcheck.speedups import Finding, SpeedupConfig, Speedups, Trial
from vca_gen.sampling.denoiser import SamplingJob
from vca_gen.sampling.request import Request
from vca_gen.training import step
from vca_gen.training.loss import RecipeConfig
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.trials import TrainingJob

PLANTED = ["--plugin", ROOT / "tests" / "runtime" / "planted_kernels.py", "--attention", "planted", "--no-compile"]
ROUTED = LossPlan(recipes=RecipeConfig(route=True))
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def plant(monkeypatch):
    return lambda ways: monkeypatch.setenv("PLANTED", ways)


def starts(run):
    return [json.loads(line) for line in Path(run, "starts.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_takes_the_one_good_kernel_and_checks_only_once(data, plant):
    plant("wrong-gradient slow good")
    first = in_own_process(*train_arguments(data, "run", *PLANTED, "--max-steps", 2))
    assert "trying the planted kernel (slow)" in first and "planted: triton (good)" in first
    again = in_own_process(*train_arguments(data, "run", *PLANTED, "--max-steps", 3))
    assert "trying" not in again
    assert [(line["step"], line["tiles"]) for line in starts("run")] == [
        (0, {"planted": "good"}),
        (2, {"planted": "good"}),
    ]


@pytest.mark.slow
def test_a_run_outlives_every_bad_kernel_and_says_why_in_one_line(data, plant):
    plant("crashing wrong racing slow")
    output = in_own_process(*train_arguments(data, "run", *PLANTED, "--max-steps", 2))
    (line,) = [line for line in output.splitlines() if "Going without the planted kernel" in line]
    for reason in ("crashed (Segmentation fault)", "gets the output wrong", "gave different results", "is slower"):
        assert reason in line
    assert starts("run")[0]["tiles"] == {} and starts("run")[0]["left_out"]["the planted kernel"] in line
    in_own_process(*train_arguments(data, "plain", *PLANTED, "--max-steps", 2, "--backend", "reference"))
    assert same_bits(final_state(Path("run")), final_state(Path("plain")))


@pytest.mark.slow
def test_ranks_agree_when_a_kernel_fails_on_one_of_them(data, plant):
    plant("raising-on-odd-batches")
    arguments = train_arguments(data, "run", *PLANTED, "--max-steps", 2, "--global-batch-size", 5)
    output = in_own_process(*arguments, ranks=2)
    # Rank 0 has two images and finds the kernel right and faster. Rank 1 has three.
    (own,) = (json.loads(path.read_text()) for path in findings.findings_folder().iterdir())
    assert own["trial"]["job"]["batch"] == 2 and own["finding"]["problem"] is None
    assert "it failed (RuntimeError: out of shared memory)" in output and starts("run")[0]["tiles"] == {}


def job_of(attention="vca", **changes):
    model = ModelConfig.parse(shape_of("SiT-Nano/2") | {"input_size": 8, "depth": 1, "attention": attention})
    return TrainingJob(**{"model": model, "precision": "fp32", "batch": 2} | changes)


@pytest.mark.slow
def test_a_hanging_kernel_is_killed_and_the_next_trial_starts_afresh(plant, monkeypatch):
    plant("hanging good")
    monkeypatch.setattr(plugins, "_LOADED", {str(PLANTED[1]): ""})
    # Only the other process knows the planted mixer, so its name is put in unchecked.
    model = job_of().model.model_copy(update={"attention": "planted", "attention_options": {"planted": {}}})
    job = job_of().model_copy(update={"model": model})

    def trial(way, scope="blocks"):
        return Trial(scope=scope, job=job, base=Speedups(), candidate=Speedups(tiles={"planted": way}))

    with worker.Worker(CPU) as trials:
        assert trials.run(trial("good")).problem is None
        process = trials._process
        with monkeypatch.context() as patch:
            patch.setattr(worker, "SECONDS_A_TRIAL", 1)
            assert trials.run(trial("hanging")) == Finding(problem="it did not finish in 1 seconds", timed_out=True)
        assert process.poll() is not None
        assert "cannot take NaN" in trials.run(trial("failing-in-a-whole-step", "step")).problem
        routed = job.model_copy(update={"model": model.model_copy(update={"depth": 3}), "loss": ROUTED})
        assert trials.run(trial("wrong-under-routing")).problem is None
        problem = trials.run(trial("wrong-under-routing")._replace(job=routed)).problem
        assert "gets the output wrong" in problem and "half grid" in problem


@pytest.mark.slow
def test_our_kernels_are_found_right_in_half_precision(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(plugins, "_LOADED", {str(QUICK_INTERPRETER): ""})
    job = job_of(precision="fp16")
    with worker.Worker(CPU) as trials:
        for tiles in ({"VCA": "joined"}, {"adaLN": "two-rows"}):
            trial = Trial(scope="blocks", job=job.replace(batch=1), base=Speedups(), candidate=Speedups(tiles=tiles))
            finding = trials.run(trial)
            assert finding.problem is None and 0 < finding.error_share < 0.7


@pytest.mark.slow
def test_doctor_reports_a_machine_with_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("compiled").absolute()))
    cli("doctor", "--config", "sit-s-2", "--model", "SiT-Nano/8", "--batch-size", 2, "--jobs", "sample")
    report = capsys.readouterr().out
    assert torch.__version__ in report and "Sampling SiT-Nano/8" in report
    assert "Going without compilation: it failed" in report and "no-such-compiler" in report
    assert "Chosen: not compiled, not graphed, no kernels." in report


class Card:
    """Stands in for the worker on a GPU: each part of a path takes a set share of the time, or has a problem."""

    def __init__(self, monkeypatch, shares):
        self.shares, self.trials = shares, []
        monkeypatch.setattr(worker.Worker, "run", lambda _, trial: self.run(trial))
        monkeypatch.setattr(findings, "describe_machine", lambda _: {"device": self.name})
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
        ({}, {}, 0, Speedups(compile=True, cuda_graph=True, tiles=BEST)),
        ({}, {}, 2, Speedups(compile=True, cuda_graph=True, tiles=BEST)),
        ({}, {}, 40, Speedups(compile=True, tiles=BEST)),
        ({"compile": BROKEN}, {}, 0, Speedups(cuda_graph=True, tiles=BEST)),
        ({"cuda_graph": BROKEN, "four-rows": 1.2}, {}, 0, Speedups(compile=True, tiles={"VCA": "by-phase"})),
        ({"by-phase": BROKEN}, {}, 0, Speedups(compile=True, cuda_graph=True, tiles=BEST | {"VCA": "joined"})),
        ({("by-phase", "step"): BROKEN}, {}, 0, Speedups(compile=True, cuda_graph=True)),
        ({("compile", "step"): BROKEN}, {}, 0, Speedups()),
        ({"compile": 3}, {"compile": True, "cuda_graph": False}, 0, Speedups(compile=True, tiles=BEST)),
        ({}, {"backend": "reference"}, 0, Speedups(compile=True, cuda_graph=True, backend="reference")),
    ],
)
def test_what_is_right_and_faster_is_kept(monkeypatch, changes, flags, all_reduce_ms, expected):
    Card(monkeypatch, GOOD | changes)
    selection = self_check(job_of(precision="bf16"), SpeedupConfig(**flags), GPU, all_reduce_ms=all_reduce_ms)
    assert selection.speedups == expected
    if not flags:
        assert bool(selection.left_out) != (expected.compile and expected.cuda_graph and len(expected.tiles) == 2)


def test_findings_are_kept_for_a_card_and_shape_unless_they_may_pass(monkeypatch):
    card = Card(monkeypatch, GOOD | {"joined": Finding(problem="the card was busy", lasting=False)})

    def trials_run(afresh=False, **changes):
        card.trials.clear()
        self_check(job_of(**{"precision": "bf16"} | changes), SpeedupConfig(), GPU, afresh=afresh)
        return len(card.trials)

    assert [trials_run(), trials_run(), trials_run(afresh=True)] == [8, 1, 8]
    for path in findings.findings_folder().iterdir():
        path.write_text(path.read_text().replace('"problem": null', '"problem": "damage"'))
    assert [trials_run(), trials_run(batch=3), trials_run(precision="fp16")] == [8, 8, 8]
    card.name = "another card"
    assert trials_run() == 8


@pytest.mark.parametrize("doubt", ["timed_out", "uncertain"])
def test_a_time_out_or_a_drift_is_tried_again_after_a_day(monkeypatch, doubt):
    card = Card(monkeypatch, GOOD | {"joined": Finding(problem="it may be chance", **{doubt: True})})
    for age, expected in ((0, 8), (3600, 8), (100_000, 9)):
        for path in findings.findings_folder().glob("*"):
            os.utime(path, (time.time() - age,) * 2)
        self_check(job_of(precision="bf16"), SpeedupConfig(), GPU)
        assert len(card.trials) == expected


@pytest.mark.parametrize(
    ("card", "steps", "expected"),
    [
        (H100, 100, Speedups()),
        (H100, 3000, Speedups(cuda_graph=True)),
        (H100, 400_000, Speedups(compile=True, cuda_graph=True, tiles=BEST)),
        (T4, 3000, Speedups()),  # So slow a card never waits for the host.
        (T4, 12_000, Speedups(compile=True, cuda_graph=True, tiles=BEST)),
    ],
)
def test_a_job_tries_what_its_length_repays_on_its_card(monkeypatch, card, steps, expected):
    Card(monkeypatch, GOOD)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    job = TrainingJob(model=ModelConfig.parse(shape_of("DiT-S/2")), precision="bf16", batch=32)
    assert decide.choose_speedups(job, SpeedupConfig(), GPU, 32 * steps).speedups == expected


def test_only_a_long_job_is_checked(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H100)
    job = TrainingJob(model=ModelConfig.parse(shape_of("DiT-S/2")), precision="bf16", batch=32)
    assert job.repays_checking(32 * 400_000, GPU) and not job.repays_checking(32 * 100, GPU)
    assert job.repays_checking(32 * 400_000, CPU) and not job.repays_checking(32 * 2, CPU)
    assert job.as_tried(GPU) == job and 1 <= job.as_tried(CPU).batch < 32
    sampling = SamplingJob(model=job.model, precision="bf16", batch=128)
    assert sampling.repays_checking(50_000 * 250, GPU) and not sampling.repays_checking(16 * 250, GPU)
    assert starts(train(data, Path("run"), "--max-steps", 1))[0]["compile"] is False
    assert not findings.findings_folder().exists()


def test_auto_runs_no_kernel_that_was_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    model = nano()
    backend.set_backend(model, "auto", {"adaLN": "two-rows"})
    described = backend.describe_backend(model, GPU, torch.bfloat16)
    assert described == "adaLN: triton (two-rows); VCA: reference (no self-check chose the kernel)"


@pytest.mark.parametrize(("optimizer", "graphs"), [("adamw", 2), ("muon", 3)])
def test_rounding_does_not_bring_a_right_graph_near_rejection_and_a_frozen_rate_does(monkeypatch, optimizer, graphs):
    """The graph is imitated by gradients that each err by a little more than fp32's rounding."""
    job, made = job_of(attention="softmax", optimizer=optimizer, shares_gradients=True), []
    trial = Trial(scope="step", job=job, base=Speedups(), candidate=Speedups(cuda_graph=True))
    pack, noise = step.TrainStep._pack_gradients, torch.Generator().manual_seed(0)

    def rounded(trainer, *tensors):
        pack(trainer, *tensors)
        gradients = trainer._shared
        gradients += 1e-6 * gradients.std() * torch.randn(len(gradients), generator=noise) * (gradients != 0)

    monkeypatch.setattr(step.TrainStep, "_pack_gradients", rounded)
    monkeypatch.setattr(step, "Graphed", lambda function, device=None: made.append(function) or function)
    monkeypatch.setattr("vca_gen.models.trials.milliseconds_by_turns", lambda *_: [1.0])
    finding = trial.run(CPU)
    assert finding.problem is None and finding.error_share < 0.1 and len(made) == graphs
    rate = step.OptimizationConfig.lr_at
    monkeypatch.setattr(
        step.OptimizationConfig, "lr_at", lambda recipe, at: rate(recipe, min(at, 2) if made[graphs:] else at)
    )
    finding = trial.run(CPU)
    assert "the weights wrong" in finding.problem and finding.uncertain


def jobs_tried(monkeypatch):
    jobs = []
    monkeypatch.setattr(ModelJob, "repays_checking", lambda *_: True)
    monkeypatch.setattr(worker.Worker, "run", lambda _, trial: jobs.append(trial.job) or Finding(base_ms=1, ms=2))
    return jobs


def test_doctor_tries_the_job_that_train_would_and_no_length_repeats_it(data, teacher, monkeypatch):
    jobs = jobs_tried(monkeypatch)
    flags = ["--config", "fast", "--model", "SiT-Nano/2", "--align-teacher", teacher, *TINY]
    cli("doctor", *flags, "--num-classes", 3, "--jobs", "train")
    cli("doctor", *flags, "--data-path", data, "--max-steps", 1, "--jobs", "train")
    named, with_data = jobs
    assert named.model_dump() == with_data.model_dump()
    assert (named.optimizer, named.loss.recipes.route, named.batch) == ("muon", True, 8)
    for steps in (1, 2):
        cli("train", *flags, "--data-path", data, "--max-steps", steps, "--align-until", steps)
    assert len(jobs) == 2
    cli("doctor", *flags, "--jobs", "train", "--processes", 3)
    assert [(job.batch, job.shares_gradients) for job in jobs[2:]] == [(2, True), (3, True)]


def test_a_resumed_run_keeps_its_path_whatever_the_check_would_say_now(data, monkeypatch):
    monkeypatch.setattr(ModelJob, "repays_checking", lambda *_: True)
    monkeypatch.setattr(worker.Worker, "run", lambda *_: Finding(base_ms=2, ms=1))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    flags = ["--model", "SiT-Nano/1", "--model-options", "depth=1", "--max-steps"]
    whole, run = train(data, Path("whole"), *flags, 4), train(data, Path("run"), *flags, 2)
    monkeypatch.setenv("VCA_GEN_CACHE", "empty")
    monkeypatch.setattr(worker.Worker, "run", lambda *_: Finding(base_ms=1, ms=2))
    assert same_bits(final_state(train(data, run, *flags, 4)), final_state(whole))
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(data, run, *flags, 5)
    train(data, run, *flags, 6, "--backend", "reference")
    chosen = {"linear": "oneDNN"}
    expected = [(True, chosen), (True, chosen), (False, chosen), (False, {})]
    assert [(line["compile"], line["tiles"]) for line in starts(run)] == expected


def test_a_card_that_takes_one_process_is_tried_in_the_job_s_own(monkeypatch):
    card = Card(monkeypatch, GOOD)
    taken = Finding(problem="it failed (CUDA error: CUDA-capable device(s) is/are busy or unavailable)", lasting=False)
    monkeypatch.setattr(worker.Worker, "run", lambda *_: taken)

    def crashing(trial, _device):
        if "by-phase" in trial.candidate.tiles.values():
            raise SystemExit
        return card.run(trial)

    monkeypatch.setattr(decide, "run_in_this_process", crashing)
    with pytest.raises(SystemExit):
        self_check(job_of(precision="bf16"), SpeedupConfig(), GPU)
    path = self_check(job_of(precision="bf16"), SpeedupConfig(), GPU).speedups
    assert path == Speedups(compile=True, cuda_graph=True, tiles=BEST | {"VCA": "joined"})


def test_a_trial_runs_on_the_lone_gpu_that_accelerate_names_without_an_index():
    job = mock.Mock(try_blocks=lambda *_: Finding(base_ms=2, ms=1))
    assert Trial(job, "blocks", Speedups(), Speedups(compile=True)).run(GPU) == Finding(base_ms=2, ms=1)


def test_the_linear_kernel_is_found_right_and_leaves_the_caller_s_generator_alone(monkeypatch):
    monkeypatch.setattr(linear, "_product", product := mock.Mock(wraps=linear._product))
    trial = Trial(scope="blocks", job=job_of(batch=16), base=Speedups(), candidate=Speedups(tiles={"linear": "oneDNN"}))
    before = torch.get_rng_state()
    finding = worker.run_in_this_process(trial, CPU)
    assert product.called and finding.problem is None and finding.error_share < 0.5
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_a_compiled_teacher_and_a_compiled_denoiser_are_found_right(teacher, monkeypatch):
    compile_, compiled = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda work, **_: compiled.append(work) or compile_(work, backend="eager"))
    aligned = job_of("softmax", loss=LossPlan(recipes=RecipeConfig(align_teacher=str(teacher))))
    sampling = SamplingJob(model=aligned.model, precision="fp32", batch=2)
    for job, scope in ((aligned, "blocks"), (sampling, "step")):
        finding = Trial(job, scope, Speedups(), Speedups(compile=True)).run(CPU)
        assert finding.problem is None and finding.error_share < 0.5
    assert {type(work.__self__).__name__ for work in compiled} == {"Block", "Dinov2Layer", "FinalLayer"}


def test_evaluation_counts_only_a_rank_s_own_images(sit_run):
    pipeline = Pipeline.from_pretrained(sit_run)
    with mock.patch.object(ModelJob, "repays_checking", return_value=False) as asked:
        request = Request([0] * 800, SamplerConfig(sampler="euler", num_sampling_steps=10), batch_size=8)
        pipeline.generator(request, lambda own: [own] * 4)
    assert asked.call_args.args[0] == 2000
