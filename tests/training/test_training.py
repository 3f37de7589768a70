import io
import json
import math
import shutil
import sys

import pytest
import torch
from helpers import TINY, cli, final_state, logged, nano, refusal, relative_error, same_bits, train, train_arguments
from PIL import Image

from vca_gen.data.dataset import Dataset
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.diffusion.objective import Batch
from vca_gen.runtime.seeds import batch_indices
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.step import SpeedConfig, TrainStep

SHORT = ["--max-steps", 6, "--log-every", 1]


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("plain"), *SHORT)


def test_a_run_folder_holds_what_the_manual_says(sit_run):
    found = {str(path.relative_to(sit_run)) for path in sit_run.rglob("[!.]*.*")}
    checkpoints = {"checkpoints/0000020.safetensors", "checkpoints/0000040.safetensors"}
    records = {"config.yaml", "metrics.jsonl", "starts.jsonl", "loss.png", "index.html", "samples/0000040.png"}
    assert {name for name in found if not name.startswith("reference/")} == records | checkpoints
    assert Image.open(sit_run / "samples" / "0000040.png").width > 300


def test_the_original_s_command_line_makes_numbered_folders(data, tmp_path):
    flags = ["--num-classes", 3, "--epochs", 1, "--global-seed", 3, "--num-workers", 2, "--log-every", 1]
    flow = ["--path-type", "GVP", "--prediction", "noise", "--loss-weight", "None"]
    for _ in range(2):
        cli("train", "--model", "SiT-Nano/4", "--data-path", data, "--results-dir", "out", *TINY, *flags, *flow)
    first, second = sorted((tmp_path / "out").iterdir())
    assert (first.name, second.name) == ("000-SiT-Nano-4", "001-SiT-Nano-4")
    assert len(logged(first)) == math.ceil(21 / 8)


def test_a_step_is_torch_s_adamw_with_clipping_and_an_average():
    recipe = OptimizationConfig(
        global_batch_size=4, lr=1e-2, weight_decay=0.1, max_grad_norm=0.5, warmup_steps=2, ema_decay=0.2
    )
    ours, theirs, objective = nano("SiT-Nano/4"), nano("SiT-Nano/4"), FlowObjective(FlowConfig())
    trainer = TrainStep(ours, Loss(objective, [], RecipeConfig(), ours.config), recipe, SpeedConfig(), Speedups())
    optimizer = torch.optim.AdamW(theirs.parameters(), weight_decay=0.1)
    name = "blocks.1.mlp.fc1.weight"
    average = theirs.state_dict()[name].clone()
    for step, (lr, decay) in enumerate([(5e-3, 1 / 10), (1e-2, 2 / 11), (1e-2, 0.2)]):
        (data, noise), t, labels = torch.randn(2, 4, 4, 8, 8), torch.rand(4), torch.arange(4)
        trainer(step, Batch(data, noise, t, labels))
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        noised = torch.lerp(noise, data, t.view(-1, 1, 1, 1))
        (theirs(noised, t, labels) - (data - noise)).square().mean().backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        optimizer.step()
        average = decay * average + (1 - decay) * theirs.state_dict()[name]
    assert relative_error(trainer.state()["raw"][name], theirs.state_dict()[name]) < 1e-4
    assert relative_error(trainer.state()["ema"][name], average) < 1e-4


def test_the_cosine_is_torch_s():
    recipe = OptimizationConfig(lr=1.0, lr_schedule="cosine", warmup_steps=4, decay_steps=24)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.1)
    for step in range(4, 25):
        assert recipe.lr_at(step) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert [recipe.lr_at(step) for step in (0, 3, 99)] == pytest.approx([0.25, 1, 0.1])


@pytest.mark.parametrize(("count", "size"), [(21, 8), (3, 8), (16, 16), (1, 2), (97, 5)])
def test_each_epoch_sees_each_example_once(count, size):
    epochs = torch.cat([batch_indices(count, size, 0, step) for step in range(count)]).view(size, count)
    assert (epochs.sort().values == torch.arange(count)).all()
    assert count < 4 or not torch.equal(epochs[0], epochs[1])


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (["--micro-batch-size", 2], 1e-5),
        (["--micro-batch-size", 3], 1e-5),
        (["--activation-checkpointing"], 1e-7),
        (["--precision", "bf16"], 1e-2),
        (["--precision", "fp16"], 1e-2),
    ],
)
def test_ways_to_save_memory_change_only_rounding(data, plain, tmp_path, flags, tolerance):
    run = train(data, tmp_path / "run", *SHORT, *flags)
    for key in ("loss", "grad_norm"):
        assert torch.allclose(torch.tensor(logged(run, key)), torch.tensor(logged(plain, key)), rtol=tolerance)


def test_previews_held_out_losses_and_scores_leave_training_alone(data, plain, tmp_path):
    monitors = ["--sample-every", 2, "--preview-steps", 2, "--val-path", data, "--val-every", 3]
    scoring = ["--score-ref", data, "--features", "pixels", "--score-every", 4, "--score-samples", 10]
    run = train(data, tmp_path / "run", *SHORT, *monitors, *scoring)
    assert same_bits(final_state(run), final_state(plain)) and logged(run) == logged(plain)
    (_, early), (_, late) = logged(run, "val_loss")
    assert late < early
    assert [step for step, _ in logged(run, "fd_pixels_10")] == [4, 6]
    assert len(list((run / "samples").iterdir())) == 3


@pytest.mark.slow
def test_the_held_out_loss_has_fixed_noise_and_matches_classes_by_name(data, sit_run, tmp_path):
    def losses(name):
        """Of the dogs' pictures under that class name, for a trained model that no longer moves."""
        shutil.copytree(data / "dog", tmp_path / name / name)
        flags = ["--init-from", sit_run, "--val-path", name, "--val-every", 1, "--max-steps", 3, "--lr", 1e-30]
        return [loss for _, loss in logged(train(data, tmp_path / f"run-{name}", *flags), "val_loss")]

    # By position, each would be the first class, and all three alike.
    cat, dog, panda = map(losses, ("cat", "dog", "red panda"))
    assert len(dog) == 3 and len(set(dog)) == 1
    assert dog[0] < min(cat[0], panda[0])


def poison(monkeypatch, bad):
    latents, calls = Dataset.latents, iter(range(10**6))
    monkeypatch.setattr(Dataset, "latents", lambda *given: latents(*given) * (torch.nan if bad(next(calls)) else 1))


@pytest.mark.slow
def test_a_non_finite_step_touches_nothing(data, tmp_path, monkeypatch, capsys):
    from safetensors.torch import load_file

    poison(monkeypatch, lambda step: step == 2)
    run = train(data, tmp_path / "run", *SHORT, "--ckpt-every", 1)
    before, after = (load_file(run / "checkpoints" / f"000000{step}.safetensors") for step in (2, 3))
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["guard.skipped", "guard.streak"]
    assert "Skipped step 3" in capsys.readouterr().err
    assert [step for step, loss in logged(run) if loss is None] == [3]


def test_repeated_non_finite_steps_stop_the_run_with_clean_weights(data, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, lambda step: step >= 2)
    assert "Stopping at step 12" in refusal(capsys, *train_arguments(data, tmp_path / "run", "--max-steps", 50))
    assert all(tensor.isfinite().all() for tensor in final_state(tmp_path / "run").values())


def test_fp16_halves_its_scale_on_overflow(data, tmp_path, monkeypatch):
    poison(monkeypatch, lambda step: step in (1, 2))
    state = final_state(train(data, tmp_path / "run", "--max-steps", 4, "--precision", "fp16"))
    assert (state["guard.loss_scale"], state["guard.skipped"]) == (65536 / 4, 2)


def test_tensorboard_and_wandb_get_the_logged_losses(data, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(data, tmp_path / "run", *SHORT, "--tensorboard", "--wandb", "--sample-every", 6, "--preview-steps", 2)
    wandb.teardown()
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([loss for _, loss in logged(run)])
    (shown,) = EventAccumulator(str(run / "tensorboard")).Reload().Images("preview")
    preview = Image.open(run / "samples" / "0000006.png")
    assert shown.step == 6 and Image.open(io.BytesIO(shown.encoded_image_string)).tobytes() == preview.tobytes()
    assert [Image.open(path).size for path in run.glob("wandb/offline-run-*/files/media/images/*")] == [preview.size]
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(logged(run)[-1][1]).encode() in record.read_bytes()


def test_a_missing_tracker_is_an_error(data, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(capsys, *train_arguments(data, "run", "--wandb"))
