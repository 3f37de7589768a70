"""Draws from a folder that `vca-gen export --layout onnx` wrote, with ONNX Runtime and NumPy alone.

It takes Euler's steps for a SiT on a linear path, and DDIM's for a DiT. Run it as
`python draw_with_onnx.py FOLDER CLASS`, which writes the picture to onnx.ppm.
"""

import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

Predict = Callable[[np.ndarray, float], np.ndarray]


def euler(predict: Predict, x: np.ndarray, steps: int, config: dict) -> np.ndarray:
    if config["path_type"] != "linear" or config["prediction"] not in ("velocity", "data"):
        raise ValueError("This example follows only a linear path, for a model that predicts the velocity or the data.")
    even = np.linspace(0, 1, steps + 1)
    times = even / (even + config["time_shift"] * (1 - even))
    for now, then in itertools.pairwise(times):
        output = predict(x, now)
        velocity = output if config["prediction"] == "velocity" else (output - x) / max(1 - now, 0.05)
        x = x + (then - now) * velocity
    return x


def ddim(predict: Predict, x: np.ndarray, steps: int, in_pixels: bool) -> np.ndarray:
    alpha_bars = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    times = np.linspace(999, 0, steps).round().astype(int)
    for t, now, then in zip(times, alpha_bars[times], [*alpha_bars[times[1:]], 1], strict=True):
        data = (x - np.sqrt(1 - now) * predict(x, t)) / np.sqrt(now)
        data = data.clip(-1, 1) if in_pixels else data
        noise = (x - np.sqrt(now) * data) / np.sqrt(1 - now)
        x = np.sqrt(then) * data + np.sqrt(1 - then) * noise
    return x


def draw(
    folder: str, names: list[str], steps: int = 25, guidance: float | None = None, noise: np.ndarray | None = None
) -> np.ndarray:
    """One picture for each class name, as uint8 (pictures, height, width, channels)."""
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    model, decoder = onnxruntime.InferenceSession(Path(folder, "model.onnx")), Path(folder, "decoder.onnx")
    guidance = guidance or config["sampling"].get("cfg_scale", 4 if config["can_be_guided"] else 1)
    if len(model.get_inputs()) > 3:
        raise ValueError("This example gives no conditions, and no end time to a flow map.")
    labels = np.array([config["class_names"].index(name) for name in names])
    no_class = np.full_like(labels, len(config["class_names"]))

    def output(x: np.ndarray, t: float, y: np.ndarray) -> np.ndarray:
        inputs = {"x": x.astype(np.float32), "t": np.full(len(x), t, np.float32), "y": y}
        return model.run(None, inputs)[0][:, : x.shape[1]]  # Any further channels are variances.

    def predict(x: np.ndarray, t: float) -> np.ndarray:
        if guidance == 1:
            return output(x, t, labels)
        return guidance * output(x, t, labels) + (1 - guidance) * output(x, t, no_class)

    if noise is None:
        noise = np.random.default_rng(0).standard_normal((len(names), *config["shape"]))
    if config["family"] == "SiT":
        x = euler(predict, config["noise_scale"] * noise, steps, config)
    else:
        x = ddim(predict, noise, steps, in_pixels=not decoder.exists())
    if decoder.exists():
        x = onnxruntime.InferenceSession(decoder).run(None, {"latents": x.astype(np.float32)})[0]
    return (127.5 * (x.clip(-1, 1) + 1)).round().astype(np.uint8).transpose(0, 2, 3, 1)


if __name__ == "__main__":
    (picture,) = draw(sys.argv[1], [sys.argv[2]])
    height, width, channels = picture.shape
    Path("onnx.ppm").write_bytes(f"P6 {width} {height} 255 ".encode() + picture.repeat(3 // channels, 2).tobytes())
