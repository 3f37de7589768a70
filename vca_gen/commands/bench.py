"""Times the mixer, a training step and a sampling step for every contender, side by side in one run."""

import functools
import itertools
import logging
import math
import re
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, PositiveFloat

from vca_gen.commands import contenders
from vca_gen.commands.contenders import Contender
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.models.cost import multiply_adds
from vca_gen.runtime.devices import DTYPES, default_device, device_name, resolve_precision
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.plots import Curve, Panel, plot_curves
from vca_gen.runtime.progress import on_a_terminal, progress
from vca_gen.runtime.settings.base import Settings, UserPath, as_items
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.storage.outputs import Outputs
from vca_gen.runtime.tables import Row, Table
from vca_gen.runtime.timing import Work, measure

log = logging.getLogger(__name__)
Cases = Annotated[list[str], BeforeValidator(as_items)]
_DEFAULT_CASES = {
    "cuda": {
        "mixer": ["256x256x384x6", "64x1024x384x6", "16x4096x384x6", "64x256x1152x16"],
        "train": ["S/2:256", "S/2:32", "B/2:128", "L/2:32", "XL/2:32"],
        "sample": ["S/2:256", "B/2:128", "L/2:32", "XL/2:32"],
    },
    "cpu": {"mixer": ["16x256x64x2", "4x1024x64x2", "1x4096x64x2"], "train": ["Nano/2:8"], "sample": ["Nano/2:8"]},
}
_BASELINES = {
    "mixer forward": "softmax",
    "mixer forward + backward": "softmax",
    "training step": "original",
    "sampling step": "original",
}
# For each kind of step: its title, its work in forward passes, and what prepares it.
_STEPS = {
    "train": ("training step", 3, contenders.training_step),
    "sample": ("sampling step", 1, contenders.sampling_step),
}


class BenchConfig(Settings):
    """The settings of `vca-gen bench`."""

    parts: Annotated[list[Literal["mixer", "train", "sample"]], BeforeValidator(as_items)] = [
        "mixer",
        "train",
        "sample",
    ]
    """Any of mixer, train and sample."""
    contenders: Annotated[list[Contender], BeforeValidator(as_items)] = list(typing.get_args(Contender))
    """vca-auto is what the default flags give. original is the original recipe, fp32 with TF32 and eager. diffusers
    is its DiT in bf16, compiled."""
    mixer: Cases | None = None
    """Shapes, as BATCHxTOKENSxWIDTHxHEADS. The defaults suit the device."""
    train: Cases | None = None
    """Training steps, as SIZE/PATCH:BATCH, on 4 x 32 x 32 latents."""
    sample: Cases | None = None
    """Sampling steps, likewise."""
    compile: bool = True
    """Compile the blocks in the training and sampling steps, for all but original."""
    seconds: PositiveFloat = 0.2
    """The length of each of the three timed stretches."""
    out: UserPath = Path("results/bench.json")
    """The figures. The plot goes beside them."""


def _mixer_jobs(case: str, contender: Contender, device: torch.device) -> Iterator[tuple[Row, Callable[[], Work]]]:
    shape = tuple(map(int, case.split("x"))) if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", case) else ()
    if not shape or math.isqrt(shape[1]) ** 2 != shape[1]:
        raise UserError(f"--mixer takes BATCHxTOKENSxWIDTHxHEADS with a square token count, not '{case}'.")
    if contender not in contenders.OURS:
        return
    batch, tokens, width, _ = shape
    # One image's multiply-adds. VCA has seven products with its 64 contrast tokens, and a 3 x 3 convolution.
    each = tokens * width * (2 * tokens if contender == "softmax" else 7 * 64 + 9)
    for part, backward in (("mixer forward", False), ("mixer forward + backward", True)):
        row = {
            "part": part,
            "batch": batch,
            "tokens": tokens,
            "width": width,
            "flops": (6 if backward else 2) * batch * each,
        }
        yield row, functools.partial(contenders.mixer_pass, contender, shape, backward, device)


def _step_job(
    part: str, case: str, contender: Contender, device: torch.device, compiled: bool
) -> tuple[Row, Callable[[], Work]]:
    if not (match := re.fullmatch(r"(?:DiT-)?(\w+/\d):([1-9]\d*)", case)):
        raise UserError(f"--{part} takes SIZE/PATCH:BATCH, such as S/2:256, not '{case}'.")
    model = ModelConfig.parse(shape_of(f"DiT-{match[1]}") | contenders.attention_of(contender))
    batch = int(match[2])
    name, passes, step = _STEPS[part]
    row = {
        "part": name,
        "batch": batch,
        "tokens": math.prod(model.grid),
        "flops": 2 * passes * batch * multiply_adds(model),
    }
    return row, functools.partial(step, contender, model, batch, device, compiled)


def _jobs(
    config: BenchConfig, chosen: list[Contender], device: torch.device
) -> Iterator[tuple[Row, Callable[[], Work]]]:
    for part in config.parts:
        for case, contender in itertools.product(getattr(config, part) or _DEFAULT_CASES[device.type][part], chosen):
            if part == "mixer":
                jobs = list(_mixer_jobs(case, contender, device))
            else:
                jobs = [_step_job(part, case, contender, device, config.compile)]
            for row, prepare in jobs:
                yield {"case": case, "contender": contender} | row, prepare


def _tables(rows: list[Row]) -> Iterator[str]:
    for part, baseline in _BASELINES.items():
        chosen = [row for row in rows if row["part"] == part]
        base = {row["case"]: row["ms"] for row in chosen if row["contender"] == baseline}
        shown = [
            {
                part: row["case"],
                "contender": row["contender"],
                "ms": f"{row['ms']:.3f}",
                f"speed over {baseline}": f"{base[row['case']] / row['ms']:.2f}" if row["case"] in base else "-",
                "images/s": f"{row['images_per_second']:,.0f}",
                "GiB": f"{row['peak_gib']:.3g}",
                "matrix rate": f"{row['share_of_matrix_rate']:.0%}",
            }
            for row in chosen
        ]
        if shown:
            yield Table(shown).as_text()


def _plot(rows: list[Row], device: str, path: Path) -> None:
    """The mixers' time against the token count, at the first case's width."""
    rows = [row for row in rows if row["part"].startswith("mixer")]
    panels = []
    for part in dict.fromkeys(row["part"] for row in rows):
        points = defaultdict(list)
        for row in sorted(rows, key=lambda row: row["tokens"]):
            if (row["part"], row["width"]) == (part, rows[0]["width"]):
                points[row["contender"]].append((row["tokens"], 1000 * row["ms"] / row["batch"]))
        title = f"{part}, width {rows[0]['width']}\n{device}"
        panels.append(
            Panel("tokens", "microseconds an image", [Curve(*each) for each in points.items()], title, log_x=True)
        )
    if panels:
        plot_curves(path, panels, size=(5, 3.6))


def run_bench(config: BenchConfig) -> str:
    with Outputs() as outputs:
        outputs.file(config.out, "--out", "benchmark")
        outputs.file(config.out.with_suffix(".png"), "The benchmark's plot", "plot")
        return _time_all(config)


def _time_all(config: BenchConfig) -> str:
    device = default_device()
    precision, chosen = resolve_precision("auto", device), list(config.contenders)
    if "vca-fused" in chosen and (reason := contenders.why_no_kernels_here(device)):
        log.info("Leaving out vca-fused: %s.", reason)
        chosen.remove("vca-fused")
    if "vca-auto" in chosen and not config.compile:
        log.info("Leaving out vca-auto: it stands for the default flags, which --no-compile is not.")
        chosen.remove("vca-auto")
    jobs = list(_jobs(config, chosen, device))
    rate = contenders.matrix_rate(device, DTYPES[precision])
    rows: list[Row] = []
    result = {
        "device": device_name(device),
        "torch": torch.__version__,
        "precision": precision,
        "matrix_tflops": rate / 1e12,
        "rows": rows,
    }
    bar = progress(jobs, desc="timing", unit=" cases")
    for row, prepare in bar:
        bar.set_postfix_str("{part}, {case}, {contender}".format(**row), refresh=on_a_terminal())
        try:
            milliseconds, peak = measure(prepare, device, config.seconds)
        except torch.OutOfMemoryError:
            log.warning("{part}, {case}, {contender} does not fit in memory.".format(**row))
            continue
        row["ms"], row["peak_gib"] = milliseconds, peak / 2**30
        row["images_per_second"] = 1000 * row["batch"] / milliseconds
        row["share_of_matrix_rate"] = 1000 * row["flops"] / milliseconds / rate
        rows.append(row)
        write_json(config.out, result)
    with side_job("plot"):
        _plot(rows, device_name(device), config.out.with_suffix(".png"))
    heading = f"{device_name(device)}, torch {torch.__version__}, {precision} matrix rate {rate / 1e12:.3g} TFLOP/s"
    return "\n\n".join([heading, *_tables(rows), f"Wrote {config.out}"])
