"""Downloads, from a server on loopback."""

import dataclasses
import hashlib
import http.server
import io
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import cli, refusal

from vca_gen import UserError
from vca_gen.commands import download
from vca_gen.evaluation import reference
from vca_gen.runtime.storage.download import RemoteFile
from vca_gen.runtime.storage.files import cache_folder

np.savez(_file := io.BytesIO(), np.arange(30_000))
CONTENT = _file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(404 if "absent" in self.path else 200)
        content = b"<html>Sign in</html>" if "page" in self.path else CONTENT
        self.send_header("Content-Length", len(content))
        self.end_headers()
        is_cut = "cut" in self.path or ("flaky" in self.path and len(self.server.requests) == 1)
        self.wfile.write(content[:1000] if is_cut else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def test_a_named_reference_is_fetched_once_and_checked(server, monkeypatch):
    served = {"url": f"{server.url}/ref.npz", "sha256": hashlib.sha256(CONTENT).hexdigest()}
    monkeypatch.setitem(reference.NAMED, "imagenet256", dataclasses.replace(reference.NAMED["imagenet256"], **served))
    assert [reference.locate("imagenet256").read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert server.requests == ["/ref.npz"]


@pytest.mark.parametrize(
    ("name", "digest", "reason"),
    [("absent", None, "404"), ("cut", None, "1000"), ("other", "0" * 64, "SHA256"), ("page", None, "web page")],
)
def test_a_failed_download_leaves_nothing_and_names_the_flag(server, name, digest, reason):
    with pytest.raises(UserError, match=f"{name}.npz.*{reason}.*--ref FILE"):
        RemoteFile(f"{server.url}/{name}.npz", "--ref", digest).fetch()
    assert not list(cache_folder().iterdir())


def test_offline_nothing_is_asked_for_and_the_cache_still_serves(server, monkeypatch):
    cached = RemoteFile(f"{server.url}/ref.npz", "--ref")
    cached.fetch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"HF_HUB_OFFLINE is set.*--ref FILE"):
        RemoteFile(f"{server.url}/other.npz", "--ref").fetch()
    assert cached.fetch().read_bytes() == CONTENT and server.requests == ["/ref.npz"]


def test_a_damaged_download_is_fetched_again(server):
    remote = RemoteFile(f"{server.url}/ref.npz", "--ref", hashlib.sha256(CONTENT).hexdigest())
    remote.fetch().write_bytes(bytes(len(CONTENT)))
    assert remote.fetch().read_bytes() == CONTENT


def test_download_fetches_all_that_the_configs_name_and_goes_on_past_a_failure(server, monkeypatch, capsys):
    loaded = []
    monkeypatch.setattr(download, "load_autoencoder", loaded.append)
    monkeypatch.setattr(download, "load_dinov2", lambda name, _flag: loaded.append(name))
    monkeypatch.setattr(download, "INCEPTION_WEIGHTS", RemoteFile(f"{server.url}/inception.pth", "--inception-weights"))
    monkeypatch.setitem(reference.NAMED, "imagenet256", RemoteFile(f"{server.url}/ref.npz", "--ref"))
    configs = ["--config", "sit-b-2", "--config", "fast", "--config", "fid/dit"]
    cli("download", *configs)
    assert loaded == ["stabilityai/sd-vae-ft-ema", "stabilityai/sd-vae-ft-mse", "facebook/dinov2-base"]
    assert server.requests == ["/inception.pth", "/ref.npz"] and "HF_HUB_OFFLINE=1" in capsys.readouterr().out
    cli("download", *configs, "--model", "SiT-S/2", "--vae", "none")
    cli("download", "--config", "demo")
    assert len(loaded) == 3 and len(server.requests) == 2
    monkeypatch.setattr(download, "INCEPTION_WEIGHTS", RemoteFile(f"{server.url}/absent.pth", "--inception-weights"))
    message = refusal(capsys, "download", "--config", "fid/dit")
    assert (
        "absent.pth" in message and "Fetched all the same: the VAE stabilityai/sd-vae-ft-mse, the reference" in message
    )
    Path("typo.yaml").write_text("align_teachr: dinov2")
    assert "Did you mean 'align_teacher'" in refusal(capsys, "download", "--config", "typo.yaml")


def test_a_cut_download_is_tried_again_and_gets_the_usual_mode(server):
    path = RemoteFile(f"{server.url}/flaky.npz", "--ref").fetch()
    Path("usual").touch()
    assert path.read_bytes() == CONTENT and path.stat().st_mode == Path("usual").stat().st_mode


def test_download_reads_its_settings_as_the_jobs_do(monkeypatch, capsys):
    loaded = []
    monkeypatch.setattr(download, "load_autoencoder", loaded.append)
    monkeypatch.setattr(download, "load_dinov2", lambda name, _flag: loaded.append(name))
    monkeypatch.setattr(download, "locate", str)
    Path("mine.yaml").write_text("model: SiT-S/2")
    cli("download", "--config", "mine.yaml", "--config", "fid/dit", "--features", "DINOv2")
    assert set(loaded) == {"stabilityai/sd-vae-ft-ema", "stabilityai/sd-vae-ft-mse", "facebook/dinov2-large"}
    assert "Did you mean 'dinov2'" in refusal(capsys, "download", "--features", "dinvo2")
