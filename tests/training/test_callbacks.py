"""A failure in a preview, a plot or a score never costs training or samples."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    HERE,
    cli,
    final_state,
    in_own_process,
    logged,
    same_bits,
    train,
    train_arguments,
    warnings_of,
)
from matplotlib.figure import Figure

from vca_gen.commands.main import main
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.training.callbacks import held_out_loss
from vca_gen.training.callbacks.held_out_loss import HeldOutLoss
from vca_gen.training.callbacks.preview import Preview


def watched(data, run, *extra):
    monitors = ["--sample-every", 2, "--preview-steps", 2, "--val-path", data, "--score-ref", data, "--score-every", 2]
    return train_arguments(data, run, *monitors, "--features", "pixels", "--score-samples", 4, "--max-steps", 4, *extra)


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    cli(*watched(data, run := tmp_path_factory.mktemp("whole")))
    return run


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def assert_as_whole(run, whole):
    assert same_bits(final_state(run), final_state(whole))
    assert all(logged(run, key) == logged(whole, key) != [] for key in ("loss", "val_loss"))
    assert logged(run, "fd_pixels_4")[-1] == logged(whole, "fd_pixels_4")[-1]
    assert (run / "samples" / "0000004.png").read_bytes() == (whole / "samples" / "0000004.png").read_bytes()
    assert (run / "loss.png").exists()


@pytest.mark.plots
def test_training_outlives_its_monitors_and_a_rerun_makes_up_for_the_last(data, whole, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(ImageGenerator, "latents", raising(torch.OutOfMemoryError("CUDA out of memory")))
        patch.setattr(held_out_loss, "held_out_loss", raising(RuntimeError("a bug")))
        patch.setattr(Figure, "savefig", raising(ValueError("no font")))
        said = warnings_of(capsys, *watched(data, "run"))
    for missing in ("preview at step 4: CUDA out", "fd_pixels_4 at step 2", "val_loss at step 4", "plot of the loss"):
        assert f"No {missing}" in said
    cli(*watched(data, "run"))
    assert_as_whole(Path("run"), whole)


@pytest.mark.plots
def test_a_rerun_plots_the_held_out_loss_that_it_makes_up_for(data, monkeypatch):
    arguments = train_arguments(data, "run", "--val-path", data, "--max-steps", 1)
    with monkeypatch.context() as patch:
        patch.setattr(held_out_loss, "held_out_loss", raising(RuntimeError("a bug")))
        cli(*arguments)
    without = Path("run/loss.png").read_bytes()
    cli(*arguments)
    assert Path("run/loss.png").read_bytes() != without


@pytest.mark.parametrize(("step", "job"), [(2, Preview), (4, HeldOutLoss), (4, Preview)])
def test_the_step_is_saved_before_a_side_job_that_ends_the_process(data, whole, monkeypatch, step, job):
    usual = job.__call__

    def deadly(callback):
        if callback.schedule.step == step:
            raise KeyboardInterrupt
        usual(callback)

    with monkeypatch.context() as patch:
        patch.setattr(job, "__call__", deadly)
        assert main([str(word) for word in watched(data, "run")]) == 130
    assert list(Path("run/checkpoints").glob(f"000000{step}.*"))
    Path("run/samples/.0a.partial").touch()
    cli(*watched(data, "run"))
    assert_as_whole(Path("run"), whole)
    assert sorted(path.name for path in Path("run/samples").iterdir()) == ["0000002.png", "0000004.png"]


@pytest.mark.slow
def test_one_rank_s_failing_score_stops_no_rank(data):
    Path("failing.py").write_text(
        "import os, torch\nfrom vca_gen.sampling.generator import ImageGenerator\n"
        "def fail(*_): raise torch.OutOfMemoryError('no room')\n"
        "if os.environ['RANK'] == '1': ImageGenerator.latents = fail\n"
    )
    arguments = watched(data, "run", "--plugin", "failing.py", "--micro-batch-size", 1)
    assert "No fd_pixels_4 at step 4: no room" in in_own_process(*arguments, ranks=2)
    assert logged(Path("run"), "val_loss")[-1][0] == 4


def test_the_vae_halves_its_chunk_until_it_fits(vae_folder, monkeypatch):
    vae, latents, sizes = VAE(str(vae_folder)), torch.randn(11, 5, 4, 4), []
    expected, decode = vae.decode(latents), vae.network.decode

    def cramped(chunk):
        sizes.append(len(chunk))
        return (decode if len(chunk) < 4 else raising(torch.OutOfMemoryError()))(chunk)

    monkeypatch.setattr(vae.network, "decode", cramped)
    assert (vae.decode(latents).int() - expected).abs().max() <= 1 and sizes == [11, 5, 2, 2, 2, 2, 2, 1]


def test_samples_outlive_their_grid_their_score_and_their_plot(data, sit_run, monkeypatch, capsys):
    scoring = ["evaluate", *HERE, "--ckpt", sit_run, "--ref", data, "--features", "pixels", "--num-fid-samples", 4]
    monkeypatch.setattr(Figure, "savefig", raising(ValueError("no font")))
    assert "No plot" in warnings_of(capsys, *scoring, "--num-sampling-steps", 1, "--cfg-scale", 1, 2)
    assert len(json.loads(Path("result.json").read_text())["sweep"]) == 2
    monkeypatch.setattr("vca_gen.commands.sample.draw_grid", raising(MemoryError))
    monkeypatch.setattr("vca_gen.evaluation.generated_set.Summariser", raising(MemoryError))
    for command, count in ((["sample", sit_run], 3), (scoring, 4)):
        assert main([*map(str, command), "--num-sampling-steps", "1", "--sample-dir", "kept"]) == 1
        assert len(list(Path("kept").glob("*.png"))) == count
        shutil.rmtree("kept")


@pytest.mark.plots
def test_the_loss_plot_compares_like_with_like_and_loses_no_point(data, teacher):
    from matplotlib.axes import Axes

    flags = ["--align-teacher", teacher, "--align-weight", 50, "--val-path", data, "--log-every", 1, "--max-steps", 4]
    with mock.patch.object(Axes, "errorbar", autospec=True, side_effect=Axes.errorbar) as plotted:
        run = train(data, Path("run"), *flags)
    curves = {call.kwargs["label"]: call.args for call in plotted.call_args_list}
    total, align = (torch.tensor(logged(run, key))[:, 1] for key in ("loss", "loss_align"))
    assert curves["training"][0] is curves["held out, EMA"][0] is not curves["total"][0]
    assert curves["training"][2] == pytest.approx((total - 50 * align).tolist(), abs=1e-4)
    assert total.min() < 0 and curves["total"][0].get_yscale() == "linear"


def test_the_held_out_loss_that_is_plotted_is_at_the_times_of_training(data):
    still = ["--lr", 1e-12, "--max-steps", 60, "--log-every", 60, "--prediction", "data", "--val-path", data]
    run = train(data, Path("run"), *still, "--time-sampling", "logit-normal", "--logit-mean", -2)
    [(_, training)], [(_, even)], [(_, plotted)] = (
        logged(run, key) for key in ("loss", "val_loss", "val_loss_as_trained")
    )
    assert plotted == pytest.approx(training, rel=0.2) and even > 2 * training
