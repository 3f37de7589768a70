"""A run's index.html, as a browser shows it."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import cli, refusal, train, train_arguments, warnings_of
from scenes import scenes, write_set

NAMES = ["<script>document.title='run'<", 'a" onload="x', "<img src=x onerror=alert(1)>", "猫 &amp; 犬"]
SECTIONS = ["Verdict", "Plan", "Curves", "Previews through time", "Each class", "Samples nearest to training pictures"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    data = write_set(folder / "set", {name: scenes(8, seed, side=8) for seed, name in enumerate(NAMES)})
    flags = ["--keep-best", "--features", "pixels", "--score-samples", 8, "--score-every", 2, "--sample-every", 2]
    return train(data, folder / "<b>run", *flags, "--preview-steps", 2, "--max-steps", 4, "--val-share", 0.25)


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.mark.slow
def test_the_page_has_every_part_needs_no_other_file_and_keeps_text_as_text(run):
    page = Parsed((run / "index.html").read_text(encoding="utf-8"))
    assert [text for text in page.texts if text in SECTIONS] == SECTIONS
    assert {*NAMES, "<b>run", "Step 2", "Step 4", "Training pictures"} <= set(page.texts)
    assert set((run / "verdict.txt").read_text(encoding="utf-8").splitlines()[:-1]) <= set(page.texts)
    assert not {"script", "link", "a", "b", "iframe"} & {tag for tag, _ in page.tags}
    assert all(
        set(own) == {"class", "alt", "src"} and own["src"].startswith("data:") for tag, own in page.tags if tag == "img"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")
def test_chromium_shows_every_picture_and_no_part_overflows(run):
    """The page may run no script, so a copy without that rule reports on itself."""
    report = (
        "<script>onload = () => document.title = JSON.stringify([[...document.images].map(each => each.naturalWidth), "
        "document.documentElement.scrollWidth <= innerWidth, document.scripts.length])</script>"
    )
    text = re.sub('<meta http-equiv="Content-Security-Policy".*', "", (run / "index.html").read_text(encoding="utf-8"))
    Path("copy.html").write_text(text + report, encoding="utf-8")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    command += ["--disable-component-update", "--disable-sync", "--user-data-dir=profile", "--window-size=800,600"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        [*command, "--dump-dom", Path("copy.html").resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    widths, fits, scripts = json.loads(re.search("<title>(.*?)</title>", shown.stdout)[1])
    assert len(widths) == text.count("<img ") > 20 and min(widths) > 0 and fits and scripts == 1


def test_a_run_without_scores_has_a_page_that_follows_it(data):
    run = train(data, Path("run"), "--max-steps", 1)
    assert "ended at step 1." in (run / "index.html").read_text()
    cli("train", "--run-dir", run, "--max-steps", 2)
    (run / "index.html").rename("page.html")
    cli("train", "--run-dir", run)
    assert (run / "index.html").read_text() == Path("page.html").read_text() and "step 2." in Path(
        "page.html"
    ).read_text()


def test_a_page_of_the_user_s_is_left_alone(data, capsys):
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    assert "index.html" in refusal(capsys, *train_arguments(data, "site", "--max-steps", 1))
    shutil.copy("site/index.html", train(data, "run", "--max-steps", 1))
    assert "left alone" in warnings_of(capsys, "train", "--run-dir", "run", "--max-steps", 2)
    assert Path("run/index.html").read_text() == "mine"


def test_a_terminal_shows_each_score(data, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    train(
        data,
        "run",
        "--keep-best",
        "--features",
        "pixels",
        "--score-samples",
        4,
        "--score-every",
        1,
        "--max-steps",
        2,
        "--preview-steps",
        2,
    )
    assert re.findall(r"step (\d): distance .* noise .* copies", capsys.readouterr().err) == ["1", "2"]
