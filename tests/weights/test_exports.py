"""A model outside the package: its recorded sampling, its card, ONNX, torch.export and the hub."""

import base64
import json
import re
import runpy
import threading
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from helpers import ROOT, cli, everything, example_inputs, nano, randomised, refusal, train, write_images
from huggingface_hub import ModelCard

import vca_gen
from vca_gen import FlowConfig, Pipeline

SHALLOW = {"depth": 1}


def test_an_export_draws_as_its_flags_said(sit_run, capsys):
    cli("export", sit_run, "--out", "shared", "--sampler", "euler", "--num-sampling-steps", 3, "--cfg-scale", 1.5)
    expected = Pipeline.from_pretrained(sit_run)([1], 1.5, sampler="euler", num_steps=3, output_type="latent", seed=0)
    assert torch.equal(Pipeline.from_pretrained("shared")([1], output_type="latent", seed=0).images, expected.images)
    assert "not for a SiT" in refusal(capsys, "export", sit_run, "--out", "other", "--sampler", "ddim")


def test_the_card_has_a_grid_the_scores_and_the_licence_and_no_path(data, tmp_path):
    run = train(data, tmp_path / "run", "--max-steps", 2)
    cli("evaluate", "--ckpt", run, "--features", "pixels", "--num-fid-samples", 4, "--num-sampling-steps", 2)
    score = json.loads(next(run.glob("*result*.json")).read_text())["metrics"]["fd_pixels"]
    as_scored = ["--sampler", "heun", "--num-sampling-steps", 2, "--cfg-scale", 1]
    cli("export", run, "--out", "shared", "--license", "mit", *as_scored)
    card = ModelCard.load("shared/README.md")
    assert card.data.license == "mit" and "21 pictures, from 6 to 8" in card.text and f"{score:.4g}" in card.text
    assert "(samples.png)" in card.text and Path("shared/samples.png").is_file()
    assert not any(str(tmp_path.parent).encode() in content for content in everything("shared").values())


def test_no_checkpoint_of_a_run_that_copied_gets_a_grid(data):
    run = train(data, Path("run"), "--max-steps", 1)
    with (run / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 1, "is_copying": True}) + "\n")
    cli("export", run, "--out", "shared")
    assert Path("shared/README.md").is_file() and not Path("shared/samples.png").exists()


def test_the_snippet_of_a_model_with_conditions_runs():
    write_images(Path(), {"faces": 4})
    Path("faces.csv").write_text("file,age\n000.png,20\n001.png,40\n002.png,30\n003.png,35\n")
    flags = [
        "--labels",
        "faces.csv",
        "--condition-columns",
        "age",
        "--condition-images",
        "faces",
        "--max-steps",
        1,
    ]
    cli("export", train("faces", Path("run"), *flags), "--out", "shared")
    snippet, names = re.search(r"```python\n(.*?)```", Path("shared/README.md").read_text(), re.S)[1], {}
    with chdir("shared"):
        exec(snippet, names)
    assert names["images"][0].size == (8, 8) and "'age': 31.25" in snippet


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sampler", "flow", "in_latents"),
    [("SiT-Nano/2", "euler", FlowConfig(time_shift=2), True), ("DiT-Nano/2", "ddim", None, False)],
)
def test_onnx_runtime_and_numpy_draw_our_pictures(name, sampler, flow, in_latents, vae_folder):
    channels, vae = (5, str(vae_folder)) if in_latents else (3, None)
    model = nano(name, in_channels=channels, model_options=SHALLOW)
    pipeline = Pipeline.from_model(model, vae, list("abcde"), flow)
    pipeline.save_pretrained("ours.safetensors")
    cli("export", "ours.safetensors", "--layout", "onnx", "--out", "onnx")
    draw = runpy.run_path(str(ROOT / "docs" / "examples" / "draw_with_onnx.py"))["draw"]
    for names in (["b"], ["a", "e", "c"]):
        noise = torch.randn(len(names), channels, 8, 8)
        ours = np.stack(pipeline(names, 2, num_steps=4, sampler=sampler, latents=noise).images)
        assert ours.std() > 10 and np.abs(draw("onnx", names, 4, 2, noise.numpy()) - ours.astype(int)).max() <= 1
    assert not any(str(ROOT).encode() in content for content in everything("onnx").values())


@pytest.mark.slow
def test_onnx_takes_conditions_a_flow_map_and_a_pool_that_does_not_divide_the_grid():
    write_images(Path(), {"faces": 2})
    Path("faces.csv").write_text("file,age\n000.png,20\n001.png,40\n")
    flags = [
        "--labels",
        "faces.csv",
        "--condition-columns",
        "age",
        "--objective",
        "flow-map",
        "--attention-options",
        "pool=3",
        "--max-steps",
        3,
    ]
    flags += ["--model-options", "depth=1", "rope=true", "qk_norm=true", "--lr", 0.05, "--no-ema-warmup"]
    model = vca_gen.load_model(train("faces", Path("run"), *flags, model="SiT-Nano/2"), "raw")
    cli("export", "run", "--weights", "raw", "--layout", "onnx", "--out", "onnx")
    session, (x, t, y) = onnxruntime.InferenceSession("onnx/model.onnx"), example_inputs(model)
    (name,) = model.config.conditions
    ages = torch.tensor([[20.0], [25], [50]], dtype=torch.float64)
    given = {"x": x, "t": t, "y": y, "end": t + 0.04, name: ages}
    (theirs,) = session.run(None, {key: each.numpy() for key, each in given.items()})
    ours = model(x, t, y, end=t + 0.04, conditions={name: ages}).detach()
    assert ours.std() > 0.01 and np.allclose(theirs, ours, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("attention", vca_gen.list_attentions())
def test_torch_export_takes_any_batch(attention):
    model = nano("SiT-Nano/2", attention=attention, model_options=SHALLOW).eval()
    program = torch.export.export(model, example_inputs(model), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 3)
    inputs = example_inputs(model, batch=5)
    assert torch.allclose(program.module()(*inputs), model(*inputs), atol=1e-5)


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub on loopback. It gives its repositories, each with whether it is private and its files."""
    repositories = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, content, status=200):
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            if parts[1] != "api":
                content = repositories["/".join(parts[1:3])]["files"]["/".join(parts[5:])]
                self.send_response(200)
                headers = {"Content-Length": len(content), "ETag": f'"{len(content)}"', "X-Repo-Commit": "0" * 40}
                for key, value in headers.items():
                    self.send_header(key, str(value))
                self.end_headers()
                return self.wfile.write(content if self.command == "GET" else b"")
            name = "/".join(parts[3:5])
            files = repositories[name].get("files", {})
            if "tree" in parts:
                return self.answer([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files])
            siblings = [{"rfilename": path} for path in files]
            return self.answer({"id": name, "private": repositories[name]["private"], "siblings": siblings})

        do_HEAD = do_GET

        def do_POST(self):
            body, parts = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")
            name = "/".join(parts[3:5])
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                is_private = asked.get("private") or asked.get("visibility") == "private"
                repositories.setdefault(name, {"private": is_private, "files": {}})
                self.answer({"url": f"{address}/{name}"})
            elif name.startswith("refused/"):
                self.answer({"error": "The hub's own reason"}, int(parts[4]))
            elif "preupload" in parts:
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                self.answer({"files": [plain | {"path": each["path"]} for each in json.loads(body)["files"]]})
            elif "commit" in parts:
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                repositories[name]["files"] |= {each["path"]: base64.b64decode(each["content"]) for each in files}
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "deletedFile":
                        del repositories[name]["files"][line["value"]["path"]]
                self.answer({"commitUrl": f"{address}/{name}/commit/1", "commitOid": "1"})
            else:
                self.answer({})

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        for name, value in {"HF_TOKEN": "hf_stand_in", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield repositories
        server.shutdown()


def test_an_upload_is_private_and_holds_only_the_export(sit_run, hub):
    Path("shared").mkdir()
    Path("shared/notes.txt").write_text("mine")
    cli("export", sit_run, "--out", "shared", "--push-to-hub", "me/cats")
    files = hub["me/cats"]["files"]
    assert hub["me/cats"]["private"] and set(files) == {"model.safetensors", "README.md", "samples.png", "config.json"}
    assert files["model.safetensors"] == Path("shared/model.safetensors").read_bytes()
    assert yaml.safe_load(files["README.md"].split(b"---")[1])["library_name"] == "vca-gen"


def test_a_repository_keeps_another_model_and_an_edited_readme(sit_run, dit_run, hub, capsys):
    cli("export", sit_run / "checkpoints" / "0000020.safetensors", "--push-to-hub", "me/cats")
    files = hub["me/cats"]["files"]
    files["README.md"] += b"My own words."
    before = dict(files)
    assert "another model" in refusal(capsys, "export", dit_run, "--push-to-hub", "me/cats")
    assert files == before
    with mock.patch("vca_gen.sampling.pipeline.grid_for_readme", return_value=None):
        cli("export", sit_run, "--push-to-hub", "me/cats")
    assert files["README.md"] == before["README.md"] and files["model.safetensors"] != before["model.safetensors"]
    assert "samples.png" not in files
    hub["me/other"] = {"private": True, "files": {"pytorch_model.bin": b"theirs"}}
    assert "another model" in refusal(capsys, "export", sit_run, "--push-to-hub", "me/other")


def test_a_model_in_memory_replaces_its_own_export_and_no_other_s_grid_or_repository(hub, capsys):
    first, second, other = (
        Pipeline.from_model(randomised(nano(in_channels=3, num_classes=2), seed), class_names=list(names))
        for seed, names in enumerate(["ab", "ab", "cd"])
    )
    for pipeline, name in ((first, "first"), (second, "second"), (second, "first")):
        pipeline.save_pretrained(f"{name}.safetensors")
    with pytest.raises(vca_gen.UserError, match="another model"):
        other.save_pretrained("first.safetensors")
    for name in ("first", "second", "first"):
        cli("sample", f"{name}.safetensors", "--num-sampling-steps", 2)
    assert sorted(path.name for path in Path().glob("*.png")) == ["sample-2.png", "sample.png"]
    first.push_to_hub("me/model"), second.push_to_hub("me/model")
    assert "another model" in refusal(capsys, "export", "first.safetensors", "--push-to-hub", "me/model")


def test_a_second_upload_keeps_the_user_s_own_grid_and_config(sit_run, hub):
    cli("export", sit_run, "--push-to-hub", "me/cats", "--num-sampling-steps", 1)
    own = {"samples.png": b"my picture", "config.json": b"{}"}
    hub["me/cats"]["files"] |= own
    cli("export", sit_run, "--push-to-hub", "me/cats", "--num-sampling-steps", 2)
    assert own.items() <= hub["me/cats"]["files"].items()


def test_the_user_s_files_under_an_export_s_names_are_not_uploaded(sit_run, data, hub):
    Path("shared").mkdir()
    Path("shared/config.json").write_text('{"key": "secret"}')
    Path("shared/samples.png").write_bytes((data / "cat" / "000.png").read_bytes())
    cli("export", sit_run, "--out", "shared", "--push-to-hub", "me/cats")
    assert set(hub["me/cats"]["files"]) == {"model.safetensors", "README.md"}


@pytest.mark.parametrize(("status", "needs_login"), [(400, False), (413, False), (403, True)])
def test_a_failed_upload_gives_the_hub_s_reason(sit_run, hub, capsys, status, needs_login):
    message = refusal(capsys, "export", sit_run, "--push-to-hub", f"refused/{status}")
    assert "The hub's own reason" in message and ("Log in" in message) == needs_login


def test_a_private_repository_is_not_taken_for_a_public_one(sit_run, hub, capsys):
    hub["me/cats"] = {"private": True, "files": {}}
    assert "is private" in refusal(capsys, "export", sit_run, "--push-to-hub", "me/cats", "--no-private")
    assert not hub["me/cats"]["files"]


def test_a_public_repository_is_written_only_when_asked(sit_run, hub, capsys):
    assert Pipeline.from_pretrained(sit_run).push_to_hub("me/cats", private=False).endswith("/me/cats")
    assert not hub["me/cats"]["private"] and hub["me/cats"].pop("files")
    assert "--no-private" in refusal(capsys, "export", sit_run, "--push-to-hub", "me/cats")
