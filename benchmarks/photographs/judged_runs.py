"""Trains a run on each set, and keeps its checkpoints' samples with the features that DINOv2 gives them."""

import torch
import torch.nn.functional as F
from picture_sets import real_pictures, written_set
from safetensors.torch import load_file, save_file

import vca_gen
from vca_gen.evaluation.metrics.features import imagenet_normalised, load_dinov2
from vca_gen.runtime.progress import progress


def add_flags_of_the_judge(parser):
    add = parser.add_argument
    add("--judge", default="facebook/dinov2-small", help="The DINOv2 that judges.")
    add("--judge-side", type=int, default=112, help="The size at which it sees a picture.")
    add("--judge-samples", type=int, default=2000, help="The samples of each model, and the most real pictures.")


@torch.no_grad()
def judge_features(flags, images):
    network, features = load_dinov2(flags.judge, "--judge").bfloat16(), []
    for batch in progress(images.split(16), desc="judging"):
        resized = F.interpolate(batch.expand(-1, 3, -1, -1) / 255, flags.judge_side, mode="bicubic", antialias=True)
        features.append(network(pixel_values=imagenet_normalised(resized).bfloat16()).pooler_output.float())
    return torch.cat(features)


def _kept(path, make):
    if not path.exists():
        save_file(make(), path)
    return load_file(path)


def judged_run(flags, kind, count):
    """The judge's features of the set, and for each step the samples' `images`, `labels` and `features`."""
    place, run = flags.folder / f"{kind}-{count}", flags.folder / f"{kind}-{count}" / "run"

    def of_real_pictures():
        return {
            "features": judge_features(flags, real_pictures(flags.cifar, kind, count)[0][:count][: flags.judge_samples])
        }

    def of_step(step):
        unwatched = {"keep_best": False, "sample_every": 0, "val_every": 10**6, "compile": False}
        given = {"data_path": written_set(flags, kind, count), "run_dir": run, "decode_workers": 0}
        plain = {
            "model": "SiT-Nano/4",
            "model_options": {"depth": 2, "width": 96, "heads": 3},
            "lr_schedule": "constant",
        }
        vca_gen.train(**given, **unwatched, **plain, auto=True, max_steps=step, backend="reference")
        pipeline = vca_gen.Pipeline.from_pretrained(run)
        labels = torch.arange(flags.judge_samples) % len(pipeline.class_names)
        names = [pipeline.class_names[label] for label in labels]
        images = (255 * pipeline(names, 1, seed=0, num_steps=8, batch_size=50, output_type="pt").images).round().byte()
        return {"images": images.contiguous(), "labels": labels, "features": judge_features(flags, images)}

    steps = {
        step: _kept(place / f"samples-{step}.safetensors", lambda step=step: of_step(step)) for step in flags.steps
    }
    return _kept(place / "real.safetensors", of_real_pictures)["features"], steps
