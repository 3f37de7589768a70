"""What a user asks for is done, or they are told that it is not. And a call leaves the caller's state as it was."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from helpers import (
    HERE,
    ROOT,
    TINY,
    cli,
    final_state,
    logged,
    nano,
    refusal,
    same_bits,
    train,
    train_arguments,
    warnings_of,
)

import vca_gen
from vca_gen import FlowConfig, FlowObjective, Pipeline, UserError
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import tf32
from vca_gen.training.recipes.loss_plan import LossPlan

QUICK = ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 1]


@pytest.mark.parametrize("detaches", [False, True])
@pytest.mark.slow
def test_a_recipe_acts_on_the_call_that_is_trained(data, teacher, detaches):
    @vca_gen.register_objective("peeks")
    class Peeks(FlowObjective):
        def __init__(self, site, _options):
            super().__init__(site.flow)

        def forward(self, model, batch):
            with torch.set_grad_enabled(detaches):
                model(batch.noise, batch.t, batch.labels).detach()
            return super().forward(model, batch)

    flags = ["--cosine-weight", 1, "--align-teacher", teacher, "--max-steps", 2]
    peeking, plain = train(data, Path("peeking"), *flags, "--objective", "peeks"), train(data, Path("plain"), *flags)
    assert same_bits(final_state(peeking), final_state(plain))


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.dropout = inner, torch.nn.Dropout(0.5)

    def forward(self, x, t, y):
        return self.dropout(self.inner(x, t, y)) * 0 + 1


class Subclassed(Backbone):
    def forward(self, x, t, y):
        return super().forward(x, t, y) * 0 + 1


def hooked(model):
    model.final_layer.register_forward_hook(lambda _layer, _inputs, output: output * 0 + 1)
    return model


@pytest.mark.parametrize("change", [Wrapped, lambda model: Subclassed(model.config), hooked])
def test_a_model_that_changes_our_output_is_the_one_sampled(change):
    model, noise = change(nano("SiT-Nano/2", in_channels=3)).train(), torch.randn(1, 3, 8, 8)
    pipeline = Pipeline.from_model(torch.compile(model, backend="eager"))
    assert torch.allclose(
        pipeline([0], num_steps=2, sampler="euler", latents=noise, output_type="latent").images, noise + 1, atol=1e-5
    )
    assert all(each.training for each in model.modules())
    with pytest.raises(UserError, match="only the inner model"):
        pipeline.save_pretrained("saved")


def test_the_time_shift_is_applied_once_in_one_s_own_loop_and_in_a_plan():
    flow, data = FlowConfig(time_shift=3), torch.zeros(20_000, 1, 1, 1)
    own = FlowObjective(flow).batch(data, torch.zeros(len(data)), torch.Generator().manual_seed(0)).t
    planned = LossPlan(flow=flow).build(nano("SiT-Nano/2").config, 0).times(torch.linspace(0, 1, len(data)))
    for times in (own, planned):
        assert times.mean() == pytest.approx(0.324, abs=0.006)


@pytest.mark.slow
def test_the_config_of_an_extended_run_repeats_it(data):
    flags = ["--model", "SiT-Nano/2", "--route", "--lr-schedule", "cosine", "--log-every", 1, "--max-steps"]
    for steps in (5, 10):
        run = train(data, Path("run"), *flags, steps)
    cli("train", "--config", run / "config.yaml", "--run-dir", "again")
    written = yaml.safe_load((run / "config.yaml").read_text())
    assert logged(Path("again")) == logged(run) and (written["route_until"], written["decay_steps"]) == (4, 5)


@pytest.mark.slow
def test_what_will_have_no_effect_or_another_one_is_warned_of(data, sit_run, capsys):
    routed = train_arguments(data, "routed", "--model", "SiT-Nano/2", "--route", "--max-steps")
    assert "dense" not in warnings_of(capsys, *routed, 5)
    assert "no dense step" in warnings_of(capsys, *routed, 3, "--route-until", 800, "--run-dir", "short")
    drawing = ["sample", sit_run, "--num-sampling-steps", 1]
    assert "the very weights" in refusal(capsys, *drawing, "--guide", sit_run)
    assert "--model-options has no effect" in refusal(capsys, *drawing, "--model-options", "rope=true")
    tuning = ["train", "--init-from", sit_run, "--data-path", data, *TINY, "--dry-run"]
    assert not warnings_of(capsys, *tuning)
    said = warnings_of(capsys, *tuning, "--prediction", "noise", "--model-options", "rope=true")
    assert "rope was False" in said and "prediction was 'velocity'" in said


def test_an_objective_s_own_head_is_named_and_its_plugin_is_not_in_another_protocol(data, sit_run, capsys):
    plugin = ["--plugin", ROOT / "docs/examples/weighted_objective.py", "--objective", "weighted"]
    run = train(data, Path("run"), *plugin, "--max-steps", 1)
    assert "objective, 'weighted', is left out" in warnings_of(
        capsys, "evaluate", *HERE, "--ckpt", run, "--ref", data, *QUICK
    )
    assert "left out" not in warnings_of(capsys, "evaluate", *HERE, "--ckpt", sit_run, "--ref", data, *QUICK)
    assert json.loads(Path("result.json").read_text())["protocol"]["plugins"] == []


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


@pytest.mark.slow
def test_the_caller_s_torch_state_changes_no_bit_and_is_left_as_it_was(data):
    def work(name):
        run = train(data, Path(name), "--max-steps", 2)
        return final_state(run) | {
            "drawn": Pipeline.from_pretrained(run)([0], num_steps=2, output_type="latent").images
        }

    usual = work("usual")
    with tf32(False):  # It restores the state for the other tests.
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        try:
            with torch.no_grad():
                unusual = work("unusual")
                state = torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()
        finally:
            torch.set_default_dtype(torch.float32)
    assert same_bits(unusual, usual) and state == ("medium", torch.float64, False)


def test_labels_may_be_tensors(sit_run):
    pipeline = Pipeline.from_pretrained(sit_run)
    for labels in (list(torch.tensor([2, 0])), torch.tensor([[2], [0]])):
        assert pipeline(labels, num_steps=1).labels == [2, 0]
    with pytest.raises(UserError, match="one class label"):
        pipeline(torch.zeros(2, 2, dtype=torch.long))


def test_the_list_of_configs_keeps_names_and_descriptions_apart(capsys):
    cli("configs")
    assert all("  " in line for line in capsys.readouterr().out.splitlines())


def test_a_margin_that_the_path_does_not_follow_is_refused(data, sit_run, capsys):
    planning = ["train", "--model", "SiT-Nano/2", "--data-path", data, *TINY, "--dry-run"]
    assert "--train-eps has no effect with a velocity" in refusal(capsys, *planning, "--train-eps", 0.01)
    assert not warnings_of(capsys, *planning, "--train-eps", 0, "--sample-eps", 0)
    assert not warnings_of(capsys, *planning, "--prediction", "noise", "--train-eps", 0.01)
    assert "--train-eps has no effect at 0" in refusal(capsys, *planning, "--path-type", "vp", "--train-eps", 0)
    drawing = ["sample", sit_run, "--num-sampling-steps", 2, "--sample-eps", 0.2]
    assert "--sample-eps has no effect" in refusal(capsys, *drawing)
    cli(*drawing, "--sampler", "sde", "--diffusion-form", "sbdm")


def test_class_folders_refuse_a_condition_scale_without_a_condition(data, capsys):
    run = train(data, "run", "--condition-images", data, "--max-steps", 1)
    command = ["sample", run, "--class-folders", "--sample-dir", "set", "--num-sampling-steps", 1]
    assert "--condition-scale has no effect" in refusal(capsys, *command, "--condition-scale", 2)
