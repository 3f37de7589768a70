"""Starting from a trained model: converting its attention, and fine-tuning all or part of it."""

import shutil
from pathlib import Path

import pytest
import torch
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
    write_images,
)

from vca_gen import Pipeline, load_model

SHORT = ["--max-steps", 4, "--ckpt-every", 2, "--log-every", 1, "--global-batch-size", 6, "--sample-every", 0]
CONVERT = ["--config", "to-vca", "--fit-steps", 3, "--score-samples", 8, "--val-samples", 8, "--preview-steps", 2]
NAMES = ["cat", "dog", "red panda"]


def source_of(family="SiT", **options):
    model = nano(f"{family}-Nano/2", attention="softmax", in_channels=3, num_classes=3, model_options={"depth": 2})
    Pipeline.from_model(model, class_names=NAMES, **options).save_pretrained("source.safetensors")
    return model.eval()


def from_source(run, *flags):
    return ["train", "--init-from", "source.safetensors", "--run-dir", run, *SHORT, *flags]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "attention"), [("SiT", "vca"), ("DiT", "vca,softmax"), ("SiT", "agent")])
def test_any_change_of_attention_is_fitted_first_and_only_the_new_mixers_move(data, family, attention):
    source = source_of(family)
    inputs, errors = example_inputs(source, 8), []
    for steps in (0, 40):
        flags = ["--data-path", data, "--attention", attention, "--lr", 1e-30, "--fit-steps", steps, "--max-steps", 1]
        cli(*from_source(f"run-{steps}", *flags))
        student = load_model(f"run-{steps}", "raw")
        errors.append(relative_error(student(*inputs), source(*inputs)))
    assert errors[1] < errors[0] / 2
    new = [f"blocks.{block}.attn" for block in ([0] if "," in attention else [0, 1])]
    for name, tensor in source.state_dict().items():
        assert name.startswith(tuple(new)) or torch.allclose(student.state_dict()[name], tensor, atol=1e-20), name


@pytest.mark.parametrize("family", ["SiT", "DiT"])
def test_a_student_that_is_its_teacher_has_nothing_to_learn(data, family):
    source_of(family)
    cli(
        *from_source(
            "run",
            "--data-path",
            data,
            "--distil",
            1,
            "--lr",
            1e-30,
            "--max-steps",
            1,
            *CONVERT[4:],
            "--features",
            "filters",
        )
    )
    assert logged(Path("run"))[0][1] < 1e-10
    assert [
        cell.strip() for cell in Path("run/conversion.md").read_text().split("over teacher")[1].split("|")[2:4]
    ] == [
        "1.000",
        "1.000",
    ]


@pytest.mark.parametrize("has_data", [True, False])
def test_a_conversion_resumes_exactly(data, has_data):
    source_of()
    cli(*from_source("whole", *CONVERT, *(["--data-path", data] if has_data else [])))
    shutil.copytree("whole", "resumed")
    Path("resumed/checkpoints/0000004.safetensors").unlink()
    cli("train", "--run-dir", "resumed")
    assert same_bits(final_state(Path("whole")), final_state(Path("resumed")))
    assert load_model("whole").config.attention == "vca" and Path("whole/teacher-and-student.png").is_file()


@pytest.mark.slow
def test_two_ranks_convert_as_one_does_and_the_result_grows_and_becomes_a_flow_map(data):
    source_of()
    cli(*from_source("one", *CONVERT))
    in_own_process(*from_source("two", *CONVERT), ranks=2)
    assert torch.allclose(torch.tensor(logged(Path("two"))), torch.tensor(logged(Path("one"))), rtol=1e-2)
    for config, size in (("grow", 16), ("one-step", 8)):
        flags = ["--config", config, "--image-size", size, "--data-path", data, "--run-dir", config, *SHORT]
        cli("train", "--init-from", "one", *flags)
        assert Pipeline.from_pretrained(config)("cat", num_steps=2, seed=0).images[0].size == (size, size)
        assert not logged(Path(config), "distil")


def test_frozen_weights_stay_and_have_no_optimiser_state(data, capsys):
    source = source_of()
    cli(*from_source("run", "--data-path", data, "--lr", 1e-2, "--trainable", "*.bias", "y_embedder.*"))
    tuned, state = load_model("run").state_dict(), final_state(Path("run"))
    trained = {name for name in tuned if name.endswith(".bias") or name.startswith("y_embedder")}
    assert {name for name, each in source.state_dict().items() if not torch.equal(each, tuned[name])} == trained
    of_the_optimiser = sum(each.numel() for name, each in state.items() if not name.startswith(("raw.", "ema.")))
    assert of_the_optimiser < 2.1 * sum(tuned[name].numel() for name in trained)
    assert "*.bais" in refusal(capsys, *from_source("other", "--data-path", data, "--trainable", "*.bais"))


def test_a_source_of_other_classes_guides_by_its_output_for_no_class():
    source = source_of()
    birds = write_images(Path("birds"), {"owl": 3, "tit": 3})
    cli(*from_source("run", "--data-path", birds, "--lr", 1e-2))
    tuned, noise, t = load_model("run"), torch.randn(1, 3, 8, 8), torch.zeros(1)
    own, weak = tuned(noise, t, torch.tensor([1])), source(noise, t, torch.tensor([3]))
    guided = Pipeline.from_pretrained("run", guide="source.safetensors")
    drawn = guided("tit", 3, num_steps=1, sampler="euler", latents=noise, output_type="latent").images
    assert torch.allclose(drawn, noise + (weak + 3 * (own - weak))[:, :3], atol=1e-5)


@pytest.mark.slow
def test_fine_tune_scores_and_keeps_its_best_as_auto_does():
    source_of()
    birds = write_images(Path("birds"), {"owl": 15, "tit": 15}, size=12)
    cli(*from_source("run", "--config", "fine-tune", "--data-path", birds, "--score-samples", 8))
    card = Pipeline.from_pretrained("run").card
    assert (card.class_names, card.image_size, card.model.attention) == (["owl", "tit"], 8, "softmax")
    assert "distance" in card.scores and Path("run/verdict.txt").is_file()


def test_distilling_refuses_classes_that_the_source_cannot_teach(capsys):
    source_of()
    birds = write_images(Path("birds"), {"cat": 2, "owl": 2})
    assert "does not know 'owl'" in refusal(capsys, *from_source("run", *CONVERT, "--data-path", birds))


def test_a_conversion_keeps_every_class_and_the_sampling_and_remakes_its_report_from_a_moved_source():
    source_of()
    cli("export", "source.safetensors", "--out", "source.safetensors", "--cfg-scale", 1.5)
    cli(*from_source("run", *CONVERT, "--source-samples", 2, "--trainable", "*.attn.qkv.weight"))
    card = Pipeline.from_pretrained("run").card
    assert card.examples_by_class() == [1, 1, 1] and card.sampling == {"cfg_scale": 1.5}
    Path("run/conversion.md").unlink()
    cli("train", "--run-dir", "run", "--init-from", Path("source.safetensors").rename("moved.safetensors"))
    assert Path("run/conversion.md").is_file()


def test_a_source_that_names_no_vae_is_converted_under_the_one_given(vae_folder):
    torch.save(dict(nano("SiT-Nano/2", attention="softmax", in_channels=5, input_size=4).state_dict()), "bare.pt")
    command = [
        "train",
        "--init-from",
        "bare.pt",
        "--family",
        "SiT",
        "--vae",
        vae_folder,
        "--run-dir",
        "run",
        *CONVERT,
        *SHORT,
    ]
    cli(*command)
    cli(*command, "--max-steps", 5)
    assert Path("run/conversion.md").is_file() and Pipeline.from_pretrained("run")(0, seed=0).images[0].size == (8, 8)
