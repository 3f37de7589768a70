"""Flags, config files and the messages for wrong ones."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    cli,
    refusal,
    train_arguments,
    warnings_of,
)

import vca_gen
from vca_gen.attention.registry import options_by_mixer
from vca_gen.commands.main import main
from vca_gen.commands.parsing import layers_of, read_flags
from vca_gen.commands.verbs import VERBS
from vca_gen.runtime.settings.config_files import shipped_configs
from vca_gen.training.config import TrainConfig

CONFIG = "data_path: café\nlr: 1e-3\nflip: no\nattention_options: {pool: [4, 4], local: false}\nmax_steps: 4e5\n"


def parsed(*arguments):
    return TrainConfig.resolve(
        layers_of(read_flags("train", TrainConfig, [str(word) for word in arguments]), TrainConfig)
    )


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n").encode(),
        ("---\n# A note\n" + CONFIG.replace("_steps", "-steps").replace("flip: no", "no_flip: true") + "vae:").encode(),
    ],
)
def test_a_config_as_editors_save_it(tmp_path, content):
    (tmp_path / "clean.yaml").write_bytes(CONFIG.encode())
    (tmp_path / "saved.yaml").write_bytes(content)
    config = parsed("--config", "saved.yaml")
    assert config.model_dump() == parsed("--config", "clean.yaml").model_dump()
    assert (str(config.data_path), config.lr, config.flip, config.max_steps) == ("café", 1e-3, False, 400_000)


@pytest.mark.parametrize(
    ("flags", "pool"),
    [
        (["--config", "a.yaml", "--attention-options", "vca.pool=1,1"], [1, 1]),
        (["--config", "a.yaml", "--config", "attention/vca-pool-8"], [8, 8]),
        (["--config", "dit-s-2", "--config", "a.yaml"], [4, 4]),
        (["--config", "dit-s-2", "--attention-options.pool", 2, 3], [2, 3]),
        (["--config", "a.yaml", "--attention", "vca,softmax"], [4, 4]),
        (["--config", "a.yaml", "--attention", "hydra"], None),
        (["--config", "dit-s-2", "--config", "attention/softmax-local"], None),
    ],
)
def test_the_later_option_wins_however_it_is_spelt(tmp_path, flags, pool):
    (tmp_path / "a.yaml").write_bytes(CONFIG.encode())
    config = parsed(*flags, "--data-path", "x")
    assert options_by_mixer(config.attention.split(","), config.attention_options).get("vca", {}).get("pool") == pool


def test_an_empty_option_is_its_default(tmp_path):
    (tmp_path / "a.yaml").write_text("attention_options:\n  local:\n  joint: off\n")
    options = options_by_mixer(["vca"], parsed("--config", "a.yaml", "--data-path", "x").attention_options)["vca"]
    assert (options["local"], options["joint"]) == (True, False)


def test_a_terminal_that_takes_only_ascii(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_bytes(CONFIG.encode())
    with open("printed.txt", "w", encoding="ascii") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        cli("configs", "a.yaml")
    assert "caf\\xe9" in (tmp_path / "printed.txt").read_text()


def test_a_flag_beats_the_file_wherever_it_stands(tmp_path):
    (tmp_path / "a.yaml").write_bytes(CONFIG.encode())
    flags = ["--lr", 0.5, "--flip", "--epochs", 2, "--attention-options", "pool=2,2"]
    for config in (parsed(*flags, "--config", "a.yaml"), parsed("--config", "a.yaml", *flags)):
        assert (config.lr, config.flip, config.total_steps(256)) == (0.5, True, 2)
        assert config.attention_options == {"pool": "2,2", "local": "false"}


@pytest.mark.parametrize("name", [name for name in shipped_configs() if re.fullmatch(r"[ds]it-\w+-\d", name)])
def test_the_papers_recipe_by_name(name):
    config = parsed("--config", name, "--data-path", "x", "--attention", "softmax")
    assert config.model.lower().replace("/", "-") == name
    assert (config.global_batch_size, config.lr, config.max_steps, config.ema_decay) == (256, 1e-4, 400_000, 0.9999)
    assert config.flip and config.ema_decay_at(100_000) == 0.9999


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"learning_rat: 1\nlr_schedul: cosine", "Did you mean 'lr_schedule'"),
        (b"lr: 1\nlr: 2", "line 2"),
        (b"lr: [1", "not valid YAML"),
        (b"- lr", "name: value"),
        (b"run_dir: [a]", "run_dir cannot be"),
        (b"lr: .nan", "lr cannot be"),
        (b"extends: a.yaml", "extends itself"),
        ("data_path: café".encode("cp1252"), "UTF-8"),
        (b"lr: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, capsys, content, reason):
    (tmp_path / "a.yaml").write_bytes(content)
    assert reason in refusal(capsys, "train", "--config", "a.yaml", "--data-path", "x")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--max-step", 1], "Did you mean '--max-steps'"),
        (["--data-path", "nowhere"], "nowhere does not exist"),
        (["--val-path", "nowhere"], "nowhere does not exist"),
        (["--score-ref", "nowhere", "--features", "pixels"], "nowhere does not exist"),
        (["--init-from", "nowhere.pt"], "nowhere.pt does not exist"),
        (["--config", "dit-s2"], "Did you mean 'dit-s-2'"),
        (["--model", "DiT-XS/2"], "Did you mean"),
        (["--attention", "sofmax"], "Did you mean 'softmax'"),
        (["--attention-options", "pol=2"], "Did you mean 'pool'"),
        (["--image-size", 10], "does not divide"),
        (["--global-batch-size", 0], "global_batch_size"),
        (["--num-classes", 2], "has 3"),
        (["--model", "DiT-Nano/2", "--path-type", "GVP"], "for SiT models"),
        (["--ckpt", "x.pt"], "--run-dir"),
        (["--learning-rate", 1], "Did you mean '--lr'"),
        (["--data-path", ""], "the path is empty"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_run(data, tmp_path, capsys, flags, reason):
    message = refusal(capsys, *train_arguments(data, "run", "--max-steps", 1, *flags))
    assert reason in message and message.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([verb, "--help"])
    assert f"vca-gen {verb}" in capsys.readouterr().out


def test_configs_are_listed_and_shown(capsys):
    cli("configs")
    cli("configs", "sit-xl-2")
    printed = capsys.readouterr().out
    assert "fid/sit-sde" in printed and "model: SiT-XL/2" in printed


@pytest.mark.parametrize(("script", "verb"), [("train", "train"), ("sample", "sample"), ("evaluate_fid", "evaluate")])
def test_a_script_is_its_verb(script, verb, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")
    assert f"usage: vca-gen {verb}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel]
    subprocess.run(install, check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    fewer_samples = "from vca_gen.commands import demo; demo._PER_DIGIT, demo._GRID_ROWS, demo._SCORED = 2, 1, 20"
    script = f"{fewer_samples}; import runpy; runpy.run_path('site/bin/vca-gen', run_name='__main__')"
    demo = subprocess.run(
        [sys.executable, "-c", script, "demo", "--max-steps", "5"], env=environment, capture_output=True, text=True
    )
    assert "of 20 samples the asked class" in demo.stdout, demo.stderr[-3000:]
    assert (tmp_path / "results" / "demo" / "grid.png").exists()
    assert (tmp_path / "site" / "vca_gen" / "configs" / "fid" / "dit.yaml").exists()


@pytest.mark.parametrize(
    ("parent", "child", "steps"),
    [("max_steps: 9", "epochs: 2", 6), ("epochs: 2", "max_steps: 9", 9), ("epochs: 2", "max_steps:", 6)],
)
def test_the_later_file_sets_the_length(tmp_path, parent, child, steps):
    (tmp_path / "a.yaml").write_text(f"data_path: x\nglobal_batch_size: 7\n{parent}")
    (tmp_path / "b.yaml").write_text(child)
    (tmp_path / "c.yaml").write_text(f"extends: a.yaml\n{child}")
    for files in (["--config", "c.yaml"], ["--config", "a.yaml", "--config", "b.yaml"]):
        assert parsed(*files).total_steps(21) == steps


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("warmup_steps: 1e3", 1000), ("ckpt_every: 5E4", 50_000), ("max_steps: 2.5e+5", 250_000),
        ("max_steps: 400,000", 400_000), ("max_steps: 400_000", 400_000), ("lr:\t1e-3\t# A note", 1e-3),
        ("lr_schedule: Cosine", "cosine"), ("precision: BF16", "bf16"), ("compile: Auto", "auto"),
        ("model: sit-xl-2", "SiT-XL/2"), ("attention: [VCA, Linear-Angular]", "vca,linear_angular"), ("plugin:", []),
    ],
)  # fmt: skip
def test_ordinary_typing(tmp_path, line, expected):
    (tmp_path / "a.yaml").write_text(f"{line}\ndata_path: x")
    assert getattr(parsed("--config", "a.yaml", "--local-rank=0"), line.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["train", "--batch-size", 8], "'--global-batch-size'"),
        (["train", "--feature-path", "x"], "'--data-path'"),
        (["sample", "--guidance-scale", 2], "'--cfg-scale'"),
        (["train", "--data-path", "~nobody9/x"], "~nobody9/x does not exist"),
        (["sample", "--config", "~nobody9/x"], "No config file"),
        (["sample", "~nobody9/x"], "~nobody9/x does not exist"),
        (["train", "--data-path", "x", "--max-steps", 1.5], "max_steps cannot be '1.5'"),
        (["train", "--data-path", "x", "--image-size", 100_000], "the limit is 8,192"),
        (["train", "--data-path", "x", "--global-batch-size", 1e9], "the limit is 131,072"),
        (
            ["train", "--data-path", "x", "--model", "SiT-S/2", "--attention-options", "pool=100000,100000"],
            "the limit is 16,384 cells",
        ),
        (["train", "--data-path", "x", "--global-seed", "1e30"], "global_seed cannot be"),
        (["inspect", "--model", "DiT-S/1", "--vae", "none", "--image-size", 4096], "the limit is 262,144"),
        (["evaluate", "--ckpt", "x", "--ref", "x", "--num-fid-samples", "1e9"], "the limit is 10,000,000"),
        (["sample", "x", "--per-class", "1e9"], "the limit is 10,000,000"),
        (["sample", "x", "--num-sampling-steps", "1e9"], "the limit is 100,000"),
    ],
)
def test_hints_and_limits(capsys, command, reason):
    assert reason in refusal(capsys, *command)


def test_a_folder_name_that_is_not_utf8_is_read_from_and_refused_as_an_output(data, tmp_path, capsys):
    sys.stderr.reconfigure(errors="backslashreplace")  # As Python's own stderr always is, and pytest's is not.
    folder, quick = shutil.copytree(data, tmp_path / os.fsdecode(b"caf\xe9")), ["--features", "pixels"]
    encode = ["encode", "--vae", "none", "--image-size", 8, "--out"]
    cli(*encode, "cache", folder)
    cli("stats", folder, *quick)
    cli("evaluate", "--samples", folder, "--ref", "stats.npz", *quick)
    cli(*train_arguments(folder, "run", "--max-steps", 1))
    for command in (
        [*encode, folder / "c", data],
        train_arguments(data, folder / "run"),
        ["export", "run", "--out", folder / "e"],
    ):
        assert "not UTF-8" in refusal(capsys, *command)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_answer_without_torch(flag):
    code = f"import sys; from vca_gen.commands.main import main; main(['{flag}']); assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert ("doctor" if flag == "--help" else vca_gen.__version__) in printed


@pytest.mark.slow
def test_a_command_sets_torch_s_modules_aside_and_still_collects_its_own_garbage():
    code = (
        "import gc, weakref; from vca_gen.commands.main import main; main(['inspect', '--model', 'SiT-Nano/4']);"
        "import torch; assert gc.isenabled() and not any(each is vars(torch) for each in gc.get_objects());"
        "cycle = torch.nn.Module(); cycle.own = [cycle]; seen = weakref.ref(cycle); del cycle;"
        "main(['inspect', '--model', 'SiT-Nano/4']); gc.collect(); assert seen() is None"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "error" not in result.stderr, result.stderr


@pytest.mark.parametrize(("verb", "first"), [("train", "--data-path"), ("sample", "--ckpt"), ("evaluate", "--ckpt")])
def test_every_flag_stands_under_a_heading_with_the_most_needed_first(verb, first, capsys):
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    text = capsys.readouterr().out
    assert text.partition("need only these:")[2].split()[0] == first
    assert set(re.findall(r"^  (--[\w-]+)", text.partition("Other flags:")[2], re.M)) <= {"--config", "--plugin"}


def test_a_dry_run_tells_all_and_writes_nothing(data, sit_run, tmp_path, capsys):
    cli(*train_arguments(data, "new", "--epochs", 8, "--dry-run"))
    printed = capsys.readouterr().out
    assert "lr: 0.001" in printed and "341,920 parameters, on 21 examples" in printed and "Steps 0 to 21 " in printed
    assert not list(tmp_path.iterdir())
    run = shutil.copytree(sit_run, tmp_path / "run", ignore=shutil.ignore_patterns(".lock"))
    cli("train", "--run-dir", run, "--max-steps", 50, "--dry-run")
    assert "Steps 40 to 50 " in capsys.readouterr().out and not (run / ".lock").exists()


def test_redirected_output_has_plain_lines_and_no_bars(data, capsys, monkeypatch):
    monkeypatch.setattr("vca_gen.runtime.progress._SECONDS_BETWEEN_LINES", 1e-9)
    monkeypatch.setattr("vca_gen.training.callbacks.progress._SECONDS_BETWEEN_LINES", 0)
    cli(*train_arguments(data, "run", "--max-steps", 7, "--log-every", 2, "--val-path", data))
    said = capsys.readouterr().err
    assert set(re.findall(r"^step (\d)/7: loss \d.* left$", said, re.M)) == {"5", "6"}
    assert "step 7: val_loss" in said and "training: " not in said
    assert not set("\r|█") & set(said)


def test_a_setting_that_nothing_reads_is_refused(data, capsys):
    for idle in (["--min-lr-ratio", 0.5], ["--epochs", 2], ["--loss-weight", "velocity"], ["--family", "SiT"]):
        assert f"{idle[0]} has no effect" in refusal(capsys, *train_arguments(data, "run", "--max-steps", 1, *idle))
    assert "--val-every has no" in warnings_of(
        capsys, *train_arguments(data, "run", "--dry-run", "--no-auto", "--val-every", 3)
    )
    scoring = ["evaluate", "--samples", data, "--ref", data, "--features", "pixels"]
    for idle in (["--cfg-scale", 2], ["--sampler", "sde"]):
        assert f"{idle[0]} has no effect" in refusal(capsys, *scoring, *idle)


def test_a_shipped_config_may_hold_an_idle_setting_and_one_s_own_may_not(data, capsys):
    planning = train_arguments(data, "run", "--model", "SiT-Nano/2", "--dry-run", "--align-teacher", "none")
    assert not warnings_of(capsys, *planning, "--config", "fast")
    Path("mine.yaml").write_text("extends: fast")
    cli(*planning, "--config", "mine.yaml")
    Path("mine.yaml").write_text("extends: fast\nalign_weight: 2")
    assert "--align-weight has no effect" in refusal(capsys, *planning, "--config", "mine.yaml")


def test_the_list_of_configs_keeps_names_and_descriptions_apart(capsys):
    cli("configs")
    assert all("  " in line for line in capsys.readouterr().out.splitlines())
