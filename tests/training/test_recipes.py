"""Each recipe against something independent, and all of them against what every run promises."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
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
)
from PIL import Image
from safetensors.torch import load_file
from scipy import stats

import vca_gen
from vca_gen.attention.rotary import grid_positions, rotated
from vca_gen.commands.parsing import layers_of
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.evaluation.metrics.features import load_dinov2
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.training.config import TrainConfig
from vca_gen.training.loss import RecipeConfig
from vca_gen.training.muon import Muon, share_out
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.recipes.alignment import Teacher
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.step import SpeedConfig, TrainStep
from vca_gen.training.trials import TrainingJob
from vca_gen.weights import posthoc

MODERN = {"norm": "rms", "mlp": "swiglu", "rope": True, "qk_norm": True}


def objective_of(model, flow=None, **recipes):
    return LossPlan(flow=FlowConfig(**flow or {}), recipes=RecipeConfig(**recipes)).build(model.config, 0)


def test_logit_normal_times_and_the_shift_have_their_distribution():
    recipes = {"time_sampling": "logit-normal", "logit_mean": 0.4, "logit_std": 0.8}
    times = objective_of(nano("SiT-Nano/4"), {"time_shift": 3}, **recipes).times(torch.arange(2000) / 2000)
    assert times[0] == 0 and stats.kstest(times.logit(), stats.norm(0.4 - np.log(3), 0.8).cdf).statistic < 0.002


@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_the_cosine_term_sees_direction_alone(prediction):
    objective = objective_of(nano("SiT-Nano/4"), {"prediction": prediction}, cosine_weight=0.5)
    data, noise = torch.randn(2, 3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    batch, level = vca_gen.Batch(data, noise, torch.full((3,), 0.25), torch.zeros(3)), 0.75
    velocity = torch.tensor([1, 3, -1]).view(3, 1, 1, 1) * (data - noise)
    losses = objective(lambda x, t, y: velocity if prediction == "velocity" else x + level * velocity, batch)
    plain = torch.tensor([0, 4, 4]) * (data - noise).square().mean((1, 2, 3))
    assert torch.allclose(losses["cosine"], torch.tensor([0.0, 0, 2]), atol=1e-5)
    assert torch.allclose(losses["loss"], plain + 0.5 * losses["cosine"], atol=1e-4)


def test_the_block_is_lightning_dit_s_by_torch_s_own_layers():
    block = nano(attention="softmax", model_options=MODERN).blocks[0]
    weights, (stream, condition) = block.state_dict(), (torch.randn(2, 12, 64), torch.randn(2, 64))

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    frequencies = 10000 ** (-4 * torch.arange(8) / 32)
    angles = torch.cat(
        [(torch.arange(12) // 4)[:, None] * frequencies, (torch.arange(12) % 4)[:, None] * frequencies], 1
    )

    def turn(x):
        return torch.view_as_real(
            torch.view_as_complex(x.unflatten(-1, (16, 2)).contiguous()) * (1j * angles).exp()
        ).flatten(-2)

    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = linear(F.silu(condition), "adaLN_modulation.1")[:, None].chunk(
        6, -1
    )
    q, k, v = (
        linear(norm(stream, "norm1") * (1 + scale) + shift, "attn.qkv").view(2, 12, 3, 2, 32).permute(2, 0, 3, 1, 4)
    )
    mixed = F.scaled_dot_product_attention(turn(norm(q, "attn.q_norm")), turn(norm(k, "attn.k_norm")), v)
    middle = stream + gate * linear(mixed.transpose(1, 2).flatten(2), "attn.proj")
    first, second = linear(norm(middle, "norm2") * (1 + mlp_scale) + mlp_shift, "mlp.w12").chunk(2, -1)
    assert first.shape[-1] == 170
    assert (
        relative_error(block(stream, condition, (3, 4)), middle + mlp_gate * linear(F.silu(first) * second, "mlp.w3"))
        < 1e-5
    )


@pytest.mark.parametrize("attention", ["softmax", "vca"])
def test_rotary_positions_count_only_by_their_differences(attention):
    mixer, tokens = nano(attention=attention, model_options=MODERN).blocks[0].attn, torch.randn(2, 16, 64)
    positions = grid_positions((4, 4), torch.device("cpu"))
    here, moved, stretched = (
        mixer(tokens, (4, 4), at) for at in (positions, positions + torch.tensor([5, -3]), 2 * positions)
    )
    assert relative_error(moved, here) < 1e-5 and relative_error(stretched, here) > 1e-2
    assert torch.allclose(rotated(tokens, positions, 2).norm(dim=-1), tokens.norm(dim=-1))


def test_muon_is_torch_s_on_each_of_q_k_and_v_and_adamw_on_the_rest():
    ours, theirs = (dict(nano(model_options=MODERN).blocks[:1].named_parameters("blocks")) for _ in range(2))
    packed = {
        "blocks.0.attn.qkv.weight": 3,
        "blocks.0.mlp.w12.weight": 2,
        "blocks.0.attn.proj.weight": 1,
        "blocks.0.mlp.w3.weight": 1,
    }
    parts = {name: list(theirs[name].data.chunk(count)) for name, count in packed.items()}
    muon = Muon(ours, OptimizationConfig(weight_decay=0.1), torch.tensor(1e-3))
    references = [
        torch.optim.Muon([part for each in parts.values() for part in each], 1e-2, 0.1),
        torch.optim.AdamW([each for name, each in theirs.items() if name not in packed], 1e-3, weight_decay=0.1),
    ]
    before = {name: each.detach().clone() for name, each in ours.items()}
    for step in range(4):
        for name, parameter in ours.items():
            theirs[name].grad = torch.randn_like(parameter)
            parameter.grad = theirs[name].grad * (torch.nan if step == 1 else 4)
            for part, gradient in zip(parts.get(name, []), theirs[name].grad.chunk(packed.get(name, 1)), strict=False):
                part.grad = gradient
        with torch.no_grad():
            muon.step(torch.tensor(step != 1), torch.tensor(4.0))
        for reference in references * (step != 1):
            reference.step()
    # torch's rounds are in bf16.
    errors = {name: relative_error(ours[name] - before[name], theirs[name] - before[name]) for name in ours}
    assert all(error < (0.03 if name in packed else 1e-3) for name, error in errors.items()), errors


@pytest.mark.parametrize("ranks", [2, 3, 7, 40])
def test_muon_divided_among_ranks_makes_the_same_update(ranks):
    def muon():
        parameters = dict(nano(model_options=MODERN).blocks.named_parameters("blocks"))
        for parameter in parameters.values():
            parameter.grad = torch.randn_like(parameter)
        return Muon(parameters, OptimizationConfig(), torch.tensor(1e-3))

    alone, arguments = muon(), (torch.tensor(True), torch.tensor(2.0))
    with torch.no_grad():
        alone.step(*arguments)
        rows = []
        for rank in range(ranks):
            last = muon()
            buffer = last.divide_work(rank, ranks)
            last.compute_share(*arguments)
            assert buffer.count_nonzero() == buffer[rank].count_nonzero()
            rows.append(buffer[rank].clone())
        buffer.copy_(torch.stack(rows))
        last.step(*arguments)
    assert same_bits(last.parameters, alone.parameters) and same_bits(last.state(), alone.state())


@pytest.mark.parametrize("ranks", [8, 16, 32])
def test_each_rank_does_about_its_share_of_an_xl_s_muon(ranks):
    stacks = [(84, 1152, 1152), (28, 1152, 1152), (56, 3072, 1152), (28, 1152, 3072)]
    shares = np.array(share_out(stacks, ranks))
    work = np.array([5 * (2 * 1152**2 * max(sides) + 1152**3) for _, *sides in stacks]) @ shares
    assert shares.sum(1).tolist() == [84, 28, 56, 28] and work.max() < 1.1 * work.sum() / ranks


def test_the_teacher_runs_inside_the_step_in_its_number_format(teacher):
    model, formats = nano("SiT-Nano/2", in_channels=3), []
    objective = objective_of(model, align_teacher=str(teacher))
    objective.terms[0].teacher.network.encoder.layer[0].mlp.register_forward_hook(
        lambda *seen: formats.append(seen[2].dtype)
    )
    trainer = TrainStep(
        model,
        objective,
        OptimizationConfig(global_batch_size=2),
        SpeedConfig(precision="bf16"),
        Speedups(),
    )
    batch = TrainingJob(model=model.config, precision="bf16", batch=2).synthetic_batch(
        objective, 2, torch.device("cpu")
    )
    assert not formats
    trainer(0, batch)
    assert formats == [torch.bfloat16] and trainer.loss_totals[2] != 0


def test_a_route_is_the_middle_blocks_on_one_token_of_each_cell():
    model = nano("SiT-Nano/2", input_size=(8, 12))
    route = objective_of(model, route=True).draw(3, torch.Generator().manual_seed(0), 0, (8, 12), True)["route"]
    assert ((route // 6 // 2 * 3 + route % 6 // 2) == torch.arange(6)).all() and len(route.unique()) > 12
    x, t, y = example_inputs(model)
    before, after = model(x, t, y, hidden=1)[1], model(x, t, y, hidden=3, route=route)[1]
    condition, expected = model.t_embedder(t) + model.y_embedder(y), before.clone()
    for image, places in enumerate(route):
        chosen = before[image, places][None]
        for block in model.blocks[1:3]:
            chosen = block(chosen, condition[image : image + 1], (2, 3))
        expected[image, places] = chosen[0]
    assert relative_error(after, expected) < 1e-5


@pytest.mark.slow
def test_a_post_hoc_average_is_the_one_tracked_at_that_width(data, monkeypatch):
    usual = OptimizationConfig.decays
    tracked = {"direct": lambda step: (step / (step + 1)) ** 11.18}  # g = 10.18 has a width of 0.0756.
    monkeypatch.setattr(OptimizationConfig, "decays", lambda recipe: usual(recipe) | tracked)
    run = train(
        data, Path("run"), "--posthoc-ema", "--max-steps", 120, "--model-options", "depth=1", "--attention", "softmax"
    )
    state, name = final_state(run), "blocks.0.mlp.fc1.weight"
    mixed = vca_gen.load_model(run, ema_width=(11.18 / (12.18**2 * 13.18)) ** 0.5).state_dict()[name]
    gaps = [
        (each - state[f"direct.{name}"]).norm()
        for each in (mixed, state[f"ema_narrow.{name}"], state[f"ema_wide.{name}"])
    ]
    assert gaps[0] < min(gaps[1:]) / 20 and len(list((run / "ema-snapshots").iterdir())) == 60
    assert [posthoc.exponent_of(width) for width in (0.05, 0.1)] == pytest.approx([16.97, 6.94], abs=0.005)


def everything_on(teacher):
    more = ["--cosine-weight", 1, "--time-shift", 2, "--prediction", "data", "--posthoc-ema", "--log-every", 1]
    return [
        "--config",
        "fast",
        "--align-teacher",
        teacher,
        "--align-until",
        3,
        "--route-until",
        5,
        "--model",
        "SiT-Nano/2",
        *more,
    ]


@pytest.fixture(scope="module")
def fast_run(data, teacher, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("fast"), *everything_on(teacher), "--max-steps", 8)


def assert_same_course(run, other):
    for key in ("loss", "loss_align", "loss_cosine", "grad_norm"):
        assert torch.allclose(torch.tensor(logged(run, key)), torch.tensor(logged(other, key)), rtol=2e-3, atol=1e-5)


@pytest.mark.slow
def test_all_together_resume_to_the_bit_and_export_the_model_alone(data, teacher, fast_run):
    for steps in (2, 4, 8):
        run = train(data, Path("run"), *everything_on(teacher), "--max-steps", steps)
    assert same_bits(final_state(run), final_state(fast_run)) and logged(run) == logged(fast_run)
    assert [loss != 0 for _, loss in logged(run, "loss_align")] == [True] * 3 + [False] * 5
    cli("export", run, "--out", "exported", "--ema-width", 0.07)
    assert any("projector" in name for name in final_state(run))
    assert not any("projector" in name for name in load_file("exported/model.safetensors"))
    cli("inspect", "exported", "--maps", "--num-sampling-steps", 2)


@pytest.mark.slow
def test_all_together_are_the_same_on_two_ranks_and_in_a_graph(data, teacher, fast_run, monkeypatch):
    import replayed_step

    flags = [*everything_on(teacher), "--max-steps", 8]
    in_own_process(*train_arguments(data, "two", *flags, "--micro-batch-size", 3), ranks=2)
    assert_same_course(Path("two"), fast_run)
    replayed_step.install(monkeypatch.setattr)
    assert_same_course(train(data, Path("replayed"), *flags), fast_run)


@pytest.mark.slow
def test_the_teacher_sees_the_same_crop_and_flip_from_a_cache(data, teacher, vae_folder, capsys):
    flags = [
        "--align-teacher",
        teacher,
        "--vae",
        vae_folder,
        "--model",
        "SiT-Nano/2",
        "--max-steps",
        2,
        "--log-every",
        1,
    ]
    cli("encode", shutil.copytree(data, "set"), "--vae", vae_folder, "--image-size", 8, "--out", "cache")
    shutil.move("set", "moved")
    assert "--align-images" in refusal(capsys, *train_arguments("cache", "cached", *flags))
    online, cached = (
        train(data, Path("online"), *flags),
        train("cache", Path("cached"), *flags, "--align-images", "moved"),
    )
    assert np.allclose(logged(online, "loss_align"), logged(cached, "loss_align"), rtol=1e-4)
    for path in Path("moved").rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    assert "does not hold the images" in refusal(
        capsys, *train_arguments("cache", "new", *flags, "--align-images", "moved")
    )


@pytest.mark.slow
def test_the_real_teacher_s_targets_are_its_patch_tokens_and_are_learned(data):
    from huggingface_hub import hf_hub_download
    from sklearn.datasets import load_sample_image
    from transformers import AutoImageProcessor

    name = "facebook/dinov2-small"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    photo, teacher = load_sample_image("flower.jpg")[150:214, 250:314].copy(), Teacher(name)
    options = {"size": {"shortest_edge": 84}, "do_center_crop": False, "return_tensors": "pt"}
    theirs = teacher.network(**AutoImageProcessor.from_pretrained(name)([photo], **options)).last_hidden_state[:, 1:]
    assert (
        F.cosine_similarity(teacher(torch.from_numpy(photo).permute(2, 0, 1)[None], (6, 6)), theirs, dim=-1).min()
        > 0.95
    )
    run = train(data, Path("run"), "--align-teacher", name, "--max-steps", 6, "--log-every", 1)
    (_, first), *_, (_, last) = logged(run, "loss_align")
    assert abs(first) < 0.1 and last < -0.3


def test_a_result_records_the_recipe_the_guide_and_each_ema_width(data, fast_run, sit_run, capsys):
    flags = [
        "evaluate",
        "--ckpt",
        fast_run,
        "--ref",
        data,
        "--features",
        "pixels",
        "--num-fid-samples",
        4,
        "--cfg-scale",
        2,
    ]
    flags += ["--sampler", "unipc", "--num-sampling-steps", 3]
    cli(*flags, "--out", "result.json", "--guide", fast_run, "--ema-width", 0.05, 0.2)
    first, second = (point["protocol"] for point in json.loads(Path("result.json").read_text())["sweep"])
    assert (first["ema_width"], second["ema_width"], first["guide"]["step"], first["network_calls"]) == (
        0.05,
        0.2,
        8,
        3,
    )
    assert (
        first["recipe"]["optimizer"] == "muon" and first["model_options"]["rope"] and Path("result-sweep.png").exists()
    )
    assert "differs in its prediction" in refusal(capsys, *flags, "--guide", sit_run)
    assert "--posthoc-ema" in refusal(capsys, "sample", sit_run, "--ema-width", 0.1)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--model", "DiT-Nano/2", "--time-sampling", "logit-normal"], "for SiT models"),
        (["--prediction", "noise", "--cosine-weight", 1], "needs --prediction velocity or data"),
        (["--channels", 1, "--cosine-weight", 1], "this data has one"),
        (["--prediction", "data", "--path-type", "gvp"], "needs --path-type linear"),
        (["--route", "--image-size", 12], "an even token grid"),
        (["--route", "--attention", "gmm"], "the half grid of --route"),
        (["--route", "--align-teacher", "x", "--align-block", 2], "inside the route"),
        (["--attention", "vca,hydra", "--model-options", "rope=true"], "hydra attention cannot take rope"),
        (["--optimizer", "moun"], "Did you mean 'muon'"),
    ],
)
def test_what_cannot_go_together_is_refused_at_the_start(data, capsys, flags, reason):
    assert reason in refusal(capsys, *train_arguments(data, "run", *flags)) and not Path("run").exists()


@pytest.mark.parametrize(
    ("model", "flags", "aligned"),
    [("SiT-S/2", [], False), ("SiT-B/2", [], True), ("SiT-B/2", ["--align-teacher", "none"], False),
     ("SiT-S/2", ["--align-teacher", "dinov2"], True)],
)  # fmt: skip
def test_fast_aligns_from_size_b_up_unless_told(data, teacher, monkeypatch, capsys, model, flags, aligned):
    asked = []

    def small_in_its_place(name, flag):
        asked.append(name)
        return load_dinov2(str(teacher), flag)

    monkeypatch.setattr("vca_gen.training.recipes.alignment.load_dinov2", small_in_its_place)
    cli(*train_arguments(data, "run", "--config", "fast", "--model", model, *flags, "--dry-run", "--no-auto"))
    said = capsys.readouterr().out
    assert asked == ["facebook/dinov2-base"] * aligned
    assert ("It is aligned to facebook/dinov2-base." in said) == aligned
    assert ("so it is not aligned" in said) == (not aligned and not flags)


def test_fast_trains_a_narrow_model_as_without_a_teacher(data):
    flags = ["--config", "fast", "--model", "SiT-Nano/2", "--max-steps", 2]
    without = train(data, Path("without"), *flags, "--align-teacher", "none")
    assert same_bits(final_state(train(data, Path("auto"), *flags)), final_state(without))


@pytest.mark.parametrize(("width", "recorded"), [(64, None), (768, "facebook/dinov2-base")])
def test_a_card_records_the_teacher_that_auto_chose(data, teacher, monkeypatch, width, recorded):
    monkeypatch.setattr(
        "vca_gen.training.recipes.alignment.load_dinov2", lambda _, flag: load_dinov2(str(teacher), flag)
    )
    settings = {"model": "SiT-Nano/4", "model_options": {"width": width}, "vae": "none", "image_size": 8}
    settings |= {"data_path": data, "align_teacher": "auto", "align_spatial": True, "max_steps": 1}
    recipe = plan_run(layers_of(settings, TrainConfig), None, current_processes()).card.recipe
    assert recipe == ({"align_teacher": recorded, "align_spatial": True} if recorded else {})
