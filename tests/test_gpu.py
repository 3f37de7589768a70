"""What only a GPU can show: the kernels in half precision, and the graphed step."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from features import FEATURES
from helpers import cli, final_state, free_port, logged, nano, relative_error, train, write_images
from kernel_checks import assert_within, block_errors, mixer_errors

from vca_gen import Pipeline
from vca_gen.diffusion.objective import Batch
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.decide import self_check
from vca_gen.runtime.selfcheck.speedups import SpeedupConfig
from vca_gen.sampling.denoiser import SamplingJob
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.step import SpeedConfig, TrainStep
from vca_gen.training.trials import TrainingJob

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FASTEST = ["--compile", "--backend", "triton", "--cuda-graph"]
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", {"a": 20, "b": 20, "c": 20}, size=16)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("head_size", "grid", "pool", "options"),
    [
        (32, (4, 4), (2, 2), {}),
        (32, (2, 8), (8, 8), {"local": False}),
        (64, (16, 16), (8, 8), {}),
        (64, (14, 14), (7, 7), {"joint": False, "half_scale": True}),
        (64, (64, 64), (8, 8), {}),
        (72, (16, 16), (8, 8), {}),
        (72, (27, 35), (5, 6), {}),
        (64, (14, 14), (7, 7), {"prefix": 1, "tiles": "joined-wide"}),
        (72, (16, 16), (8, 8), {"tiles": "by-phase"}),
    ],
)
def test_mixer_against_float64(head_size, grid, pool, options, dtype):
    errors = mixer_errors(head_size, grid, pool, dtype, "cuda", batch=3, **options)
    print(errors)
    assert_within(errors, TOLERANCES[dtype])


@pytest.mark.parametrize("modern", [False, True])
@pytest.mark.parametrize(("width", "heads"), [(384, 6), (768, 12), (1024, 16), (1152, 16)])
def test_block_against_float64(width, heads, modern):
    assert_within(block_errors(width, heads, (7, 5), torch.float16, "cuda", modern=modern), 5e-3)


def curve(images, run, *flags, steps=60):
    schedule = ["--warmup-steps", 10, "--lr-schedule", "cosine", "--decay-steps", 60, "--max-grad-norm", 1]
    train(
        images, run, "--image-size", 16, "--max-steps", steps, "--log-every", 5, *schedule, *flags, model="DiT-Nano/2"
    )
    return torch.tensor([loss for _, loss in logged(run)])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_fast_path_follows_the_plain_loss_curve(images, tmp_path, precision):
    plain = curve(images, tmp_path / "plain", "--precision", "fp32", "--no-compile")
    fast = curve(images, tmp_path / "fast", "--precision", precision, *FASTEST, "--sample-every", 20)
    print("largest gap", (fast / plain - 1).abs().max())
    assert plain[-1] < 0.7 * plain[0]
    assert (fast / plain - 1).abs().max() < 0.02


@pytest.mark.parametrize(
    "extra", [[], ["--activation-checkpointing"], ["--optimizer", "muon", "--route", "--route-until", 40]]
)
def test_a_graph_changes_nothing_under_a_schedule_accumulation_and_resume(images, tmp_path, extra):
    flags = ["--micro-batch-size", 4, "--compile", "--backend", "triton", *extra]
    eager = curve(images, tmp_path / "eager", *flags, "--no-cuda-graph")
    curve(images, tmp_path / "graphed", *flags, "--cuda-graph", steps=23)
    graphed = curve(images, tmp_path / "graphed", *flags, "--cuda-graph")
    assert relative_error(graphed, eager) < 1e-5
    ours, theirs = final_state(tmp_path / "graphed"), final_state(tmp_path / "eager")
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-5) for name in ours)


def stepped(speed, ranks=None, poisoned=()):
    recipe = OptimizationConfig(global_batch_size=4, lr=1e-3, warmup_steps=8)
    model = nano("SiT-Nano/2").cuda()
    trainer = TrainStep(
        model, LossPlan().build(model.config, 0), recipe, speed, speed.asked_speedups(model.device), ranks
    )
    torch.manual_seed(1)
    for step in range(8):
        data, noise = torch.randn(2, 4, 4, 8, 8, device="cuda")
        batch = Batch(
            data * (torch.nan if step in poisoned else 1), noise, torch.rand(4).cuda(), torch.arange(4).cuda()
        )
        torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
        try:
            trainer(step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    weights = torch.cat([each.flatten() for group in ("raw", "ema") for each in trainer.state()[group].values()])
    return weights, int(trainer.scaler.skipped)


def test_a_graphed_step_skips_bad_batches_without_a_sync():
    eager, graphed = (
        stepped(SpeedConfig(compile=False, backend="triton", cuda_graph=on), poisoned={5}) for on in (False, True)
    )
    assert graphed[1] == eager[1] == 1
    assert relative_error(graphed[0], eager[0]) < 1e-5


@pytest.mark.parametrize("graphed", [False, True])
def test_a_one_rank_nccl_group_changes_nothing(graphed):
    speed = SpeedConfig(compile=True, backend="triton", cuda_graph=graphed, micro_batch_size=2)
    alone, _ = stepped(speed)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        group_of_one = Processes(torch.device("cuda"))
        group_of_one.is_joined = True
        grouped, _ = stepped(speed, group_of_one)
    finally:
        dist.destroy_process_group()
    assert relative_error(grouped, alone) < 1e-5


@pytest.mark.parametrize(("model", "sampler"), [("SiT-Nano/2", "heun"), ("DiT-Nano/2", "ddpm")])
def test_the_graphed_denoiser_draws_the_same_pictures(images, tmp_path, model, sampler):
    run = train(images, tmp_path / "run", "--max-steps", 150, "--no-compile", "--backend", "reference", model=model)

    def draw(**options):
        pipeline = Pipeline.from_pretrained(run, **options)
        result = pipeline(
            [0, 1, 2, 0, 1], 2.0, num_steps=12, sampler=sampler, batch_size=3, guidance_interval=(0.2, 0.8), seed=0
        )
        return np.stack(result.images).astype(float)

    assert np.abs(draw(compile=True, cuda_graph=True, backend="triton") - draw(precision="fp32")).mean() < 1


@pytest.mark.parametrize("kind", [TrainingJob, SamplingJob])
def test_the_self_check_finds_nothing_wrong(kind):
    job = kind(model=ModelConfig.parse(shape_of("DiT-S/2")), precision="bf16", batch=32)
    findings = self_check(job, SpeedupConfig(), torch.device("cuda")).findings
    assert len(findings) >= 7 and not {name: each.problem for name, each in findings.items() if each.problem}


def test_a_vae_cache_and_inception_on_the_gpu(images, tmp_path, vae_folder, inception_weights):
    cli("encode", images, "--vae", vae_folder, "--image-size", 16, "--out", tmp_path / "cache")
    flags = [
        "--vae",
        vae_folder,
        "--image-size",
        16,
        "--max-steps",
        6,
        "--log-every",
        1,
        "--no-compile",
        "--precision",
        "fp32",
    ]
    online, cached = (train(data, tmp_path / f"run-{data.name}", *flags) for data in (images, tmp_path / "cache"))
    assert np.allclose(logged(online), logged(cached), rtol=1e-3)
    scoring = ["--ref", images, "--inception-weights", inception_weights, "--out", tmp_path / "result.json"]
    cli("evaluate", "--ckpt", cached, "--num-fid-samples", 20, "--num-sampling-steps", 3, *scoring)
    assert '"recall"' in (tmp_path / "result.json").read_text()


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_a_feature_trains_and_draws(feature, data, vae_folder, teacher):
    pictures = feature(data, vae=vae_folder, teacher=teacher)
    assert Pipeline.from_pretrained("run").device.type == "cuda"
    assert all(np.isfinite(each).all() and each.std() > 0 for each in pictures)
