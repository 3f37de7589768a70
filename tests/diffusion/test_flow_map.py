"""Flow maps against the closed form for Gaussian data, and against what every run promises. Internal guidance too."""

import json
from pathlib import Path

import numpy as np
import pytest
import replayed_step
import torch
from helpers import (
    HERE,
    TINY,
    cli,
    example_inputs,
    final_state,
    in_own_process,
    logged,
    nano,
    refusal,
    relative_error,
    same_bits,
    train,
    train_arguments,
    warnings_of,
)

import vca_gen
from vca_gen import Batch, FlowConfig, ObjectiveSite, Pipeline
from vca_gen.attention.kernels.linear import use_onednn
from vca_gen.diffusion.flow_map import FlowMapObjective, FlowMapOptions, derivative_along_flow, require_repeatable

MEAN, SPREAD = 0.7, 0.5
FLOW_MAP = ["--objective", "flow-map", "--objective-options", "cfg_scale=2", "--log-every", 1]
MODERN = {"norm": "rms", "mlp": "swiglu", "rope": True, "qk_norm": True}


def exact_map(x, t, end, mean=MEAN):
    """The mean velocity for data of that mean and `SPREAD`, in a form that also holds where the two times meet."""
    now, then = (((1 - each) ** 2 + (each * SPREAD) ** 2).sqrt() for each in (t, end))
    growth = ((1 + SPREAD**2) * (t + end) - 2) / (now * (now + then))
    return mean + growth.view(-1, 1, 1, 1) * (x - t.view(-1, 1, 1, 1) * mean)


def objective_of(**options):
    return FlowMapObjective(ObjectiveSite(FlowConfig(), (1, 1, 1), 0, 0, (1, 1), 1), FlowMapOptions(**options))


def test_the_derivative_and_the_sampler_give_the_closed_form():
    x, t, end = torch.full((1, 1, 1, 1), 0.3), torch.tensor([0.2]), torch.tensor([0.9])
    velocity = exact_map(x, t, t)
    derivative = derivative_along_flow(lambda state, time: exact_map(state, time, end), x, t, velocity)
    found = [each.item() for each in (velocity, exact_map(x, t, end), derivative)]
    assert found == pytest.approx([0.515385, 0.602119, 0.123907], abs=2e-6)
    noise = torch.randn(5, 1, 1, 1)
    for steps in (1, 2, 7):
        drawn = vca_gen.solve(lambda x, *times: exact_map(x, *torch.tensor(times)[:, None]), noise, "flow-map", steps)
        assert torch.allclose(drawn, MEAN + SPREAD * noise, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 2.5])
def test_the_exact_map_of_the_guided_flow_is_its_own_target(scale):
    """With no class the mean is 0. Guidance then gives the flow to Gaussian data of `scale` times the class's mean."""
    objective, generator = objective_of(cfg_scale=scale), torch.Generator().manual_seed(0)
    t, x = torch.rand(7, generator=generator), torch.randn(7, 1, 1, 1, generator=generator)
    extras, labels = objective.draw(7, generator, 1), torch.tensor([0, 0, 0, 0, 0, 1, 1])
    start = torch.where(extras["has_interval"], extras["interval"][:, 0], t)
    means = MEAN * (labels == 0).view(-1, 1, 1, 1)
    velocity = exact_map(x, start, start, means)  # An example whose own velocity is the mean one at x.
    noise = x - start.view(-1, 1, 1, 1) * velocity

    def model(x, t, y, end):
        return exact_map(x, t, end, scale * MEAN * (y == 0).view(-1, 1, 1, 1))

    assert objective(model, Batch(noise + velocity, noise, t, labels, extras))["error"].max() < 1e-10


@pytest.mark.slow
def test_a_trained_network_draws_the_gaussian_in_one_call():
    torch.manual_seed(0)
    nn, objective = torch.nn, objective_of(weight_power=0, start_mean=-1.5, end_mean=1.5)
    network = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))

    def model(x, t, _labels, end):
        return network(torch.stack([x.flatten(), 4 * t - 2, 4 * (end - t)], dim=1)).view_as(x)

    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 800)
    for step in range(800):
        batch = objective.batch(MEAN + SPREAD * torch.randn(512, 1, 1, 1), torch.zeros(512), step=step)
        optimizer.zero_grad()
        objective(model, batch)["loss"].mean().backward()
        optimizer.step()
        schedule.step()
    noise, zeros = torch.linspace(-1.5, 1.5, 9).view(-1, 1, 1, 1), torch.zeros(9)
    mapped, by_euler = (
        (noise + model(noise, zeros, None, zeros + end) - (MEAN + SPREAD * noise)).abs().mean() for end in (1, 0)
    )
    assert mapped < 0.05 < 0.3 < by_euler  # One Euler step of a plain flow takes every noise to the mean.


@pytest.mark.parametrize("attention", ["vca", "softmax"])
def test_the_derivative_is_exact_on_any_path_of_a_real_model(attention):
    model = nano("SiT-Nano/1", attention=attention, model_options=MODERN | {"depth": 1}, flow_map=True, input_size=10)
    (x, t, y), end = example_inputs(model), torch.ones(3)
    ahead, behind = (
        model.double()((x + step * x.flip(0)).double(), t.double() + step, y, end=end.double())
        for step in (1e-2, -1e-2)
    )
    use_onednn(model.float(), True)
    vca_gen.set_backend(model.blocks[0].attn, "triton")
    model.blocks[0].compile(backend=lambda *_: pytest.fail("It was compiled."))
    found = derivative_along_flow(lambda state, time: model(state, time, y, end=end), x, t, x.flip(0))
    assert relative_error(found, (ahead - behind) / 2e-2) < 5e-3


@pytest.mark.slow
def test_a_converted_sit_starts_unchanged_and_then_needs_no_flag(data, sit_run, capsys):
    converting = ["train", "--config", "one-step", "--init-from", sit_run, "--data-path", data, *TINY, "--max-steps", 1]
    cli(*converting, "--run-dir", "run", "--lr", 1e-30, "--sample-every", 1)
    ours, theirs = vca_gen.load_model("run"), vca_gen.load_model(sit_run)
    inputs = example_inputs(theirs)
    assert relative_error(ours(*inputs, end=torch.ones(3)), theirs(*inputs)) < 1e-6 and list(
        Path("run/samples").iterdir()
    )
    cli("export", "run", "--out", "exported")
    cli("sample", "exported")
    cli("evaluate", *HERE, "--ckpt", "exported", "--ref", data, "--features", "pixels", "--num-fid-samples", 4)
    protocol = json.loads(Path("result.json").read_text())["protocol"]
    assert (protocol["sampler"], protocol["network_calls"], protocol["cfg_scale"]) == ("flow-map", 2, 1.5)
    assert Pipeline.from_pretrained("exported")([0], 1.5, num_steps=1, seed=0).network_calls == 1
    assert "guidance of 1.5 folded in" in refusal(capsys, "sample", "exported", "--cfg-scale", 4)
    assert "--objective flow-map" in refusal(capsys, "sample", sit_run, "--sampler", "flow-map")


@pytest.mark.slow
def test_a_flow_map_resumes_to_the_bit_and_is_the_same_on_two_ranks_and_in_a_graph(data, teacher, monkeypatch):
    flags = [
        "--config",
        "fast",
        "--no-route",
        "--align-teacher",
        teacher,
        "--model-options",
        "depth=1",
        *FLOW_MAP,
        "--max-steps",
    ]
    whole = train(data, Path("whole"), *flags, 4)
    for steps in (1, 4):
        run = train(data, Path("run"), *flags, steps)
    assert same_bits(final_state(run), final_state(whole))
    in_own_process(
        *train_arguments(data, "two", *flags, 4, "--micro-batch-size", 3, "--activation-checkpointing"), ranks=2
    )
    replayed_step.install(monkeypatch.setattr)
    for other in (Path("two"), train(data, Path("replayed"), *flags, 4)):
        for key in ("loss_error", "grad_norm"):
            assert np.allclose(logged(other, key), logged(whole, key), rtol=2e-3)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([*FLOW_MAP, "--model", "DiT-Nano/4"], "cannot train a DiT"),
        ([*FLOW_MAP, "--path-type", "gvp"], "needs --path-type linear"),
        ([*FLOW_MAP, "--route"], "with --route"),
        ([*FLOW_MAP, "--early-head", 2], "with --early-head"),
        ([*FLOW_MAP, "--label-dropout", 0], "--label-dropout above 0"),
        (["--early-head", 4], "before the last"),
    ],
)
def test_other_pairings_are_refused_at_the_start(data, capsys, flags, reason):
    assert reason in refusal(capsys, *train_arguments(data, "run", *flags)) and not Path("run").exists()


@pytest.mark.parametrize("scale", [1, 2])
def test_internal_guidance_comes_first_and_takes_no_further_call(scale):
    model, noise = nano("SiT-Nano/2", in_channels=3, early_head=2), torch.randn(1, 3, 8, 8)
    shallow = nano("SiT-Nano/2", in_channels=3, model_options={"depth": 2})
    shallow.load_state_dict(model.state_dict(), strict=False)
    shallow.final_layer = model.final_layer_xr
    inputs = noise.expand(2, -1, -1, -1), torch.zeros(2), torch.tensor([1, 5])
    conditional, unconditional = shallow(*inputs) + 1.4 * (model(*inputs) - shallow(*inputs))
    drawn = Pipeline.from_model(model)(
        [1], scale, 0, 1, "euler", latents=noise, output_type="latent", internal_guidance=1.4
    )
    assert drawn.network_calls == 1
    assert relative_error(drawn.images, noise + unconditional + scale * (conditional - unconditional)) < 1e-5


@pytest.mark.parametrize("model", ["SiT-Nano/2", "DiT-Nano/2"])
@pytest.mark.slow
def test_an_early_head_learns_under_routing_and_resumes(data, sit_run, capsys, model):
    flags = ["--model", model, "--early-head", 2, "--route", "--route-until", 8, "--log-every", 5, "--max-steps"]
    whole = train(data, Path("whole"), *flags, 10)
    for steps in (3, 10):
        run = train(data, Path("run"), *flags, steps)
    (_, first), (_, last) = logged(run, "loss_early")
    assert same_bits(final_state(run), final_state(whole)) and last < first
    assert vca_gen.load_model(run).config.routed_blocks == range(2, 3)
    cli("sample", run, "--internal-guidance", 1.4, "--num-sampling-steps", 2)
    assert "--early-head" in refusal(capsys, "sample", sit_run, "--internal-guidance", 1.4)


@pytest.mark.slow
def test_a_flow_map_stays_one_when_it_is_fine_tuned_or_saved_bare(data, sit_run, capsys):
    convert = ["--config", "one-step", "--init-from", sit_run, "--max-steps", 1]
    assert "--objective-options" in refusal(capsys, *train_arguments(data, "map", *convert, "--cfg-scale", 3))
    train(data, "map", *convert)
    tuned = train(data, "tuned", "--init-from", "map", "--max-steps", 1)
    cli("train", "--run-dir", tuned, "--max-steps", 2)
    assert Pipeline.from_pretrained(tuned).card.sampling == {
        "sampler": "flow-map",
        "num_sampling_steps": 2,
        "cfg_scale": 1.5,
    }
    plain = train_arguments(data, "plain", "--init-from", "map", "--objective", "flow", "--max-steps", 1)
    assert "guidance of 1.5" in warnings_of(capsys, *plain)
    torch.save(vca_gen.load_model("map").state_dict(), "bare.pt")
    bare, whole = (Pipeline.from_pretrained(each)([0], output_type="latent", seed=0) for each in ("bare.pt", "map"))
    assert torch.equal(bare.images, whole.images) and bare.network_calls == 2


@pytest.mark.slow
def test_scores_that_were_sampled_otherwise_say_so(data, capsys):
    flags = ["--data-path", data, "--val-path", data, "--vae", "none", "--image-size", 8, "--model", "SiT-Nano/4"]
    flags += ["--max-steps", 1, "--global-batch-size", 2, "--sample-every", 0, "--seeds", 0, "--no-compile"]
    scoring = ["--features", "pixels", "--num-fid-samples", 3, "--num-sampling-steps", 2]
    command = ["compare", *flags, *scoring, "--variants", "vca", "one-step"]
    assert "needs --early-head" in refusal(capsys, *command, "--internal-guidance", 1.4)
    cli(*command)
    table = " ".join(Path("results/compare/table.md").read_text().split())
    assert all(words in table for words in ("| heun | 4 | 1 |", "| flow-map | 2 | 1.5 |", "different protocols"))
    assert Path("results/compare/grids.png").exists()
    early = train(data, "early", "--early-head", 1, "--max-steps", 1)
    capsys.readouterr()
    cli(
        "evaluate",
        *HERE,
        "--ckpt",
        "results/compare/vca/seed-0",
        "results/compare/one-step/seed-0",
        "--ref",
        data,
        *scoring,
    )
    cli("evaluate", *HERE, "--ckpt", early, "--internal-guidance", 1.4, "--ref", data, *scoring)
    said = capsys.readouterr().out
    ways = ["heun with 4 network calls, guidance 1", "flow-map with 2 network calls, guidance 1.5"]
    assert all(way in said for way in [*ways, "internal guidance 1.4"])


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm2d(3), torch.nn.Dropout(0.1)])
def test_layers_that_differ_from_pass_to_pass_are_refused(layer):
    with pytest.raises(vca_gen.UserError, match=type(layer).__name__):
        require_repeatable(torch.nn.Sequential(torch.nn.Dropout(0), layer))
