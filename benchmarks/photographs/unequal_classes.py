"""Whether --balance-classes and --fill-to help on five classes of 500, 500, 500, 20 and 20 photographs.

Run it as `python benchmarks/photographs/unequal_classes.py FOLDER CIFAR`. A small classifier is trained on the set,
topped up in several ways, and tested on CIFAR-100's test pictures of those classes.
"""

import statistics

import numpy as np
import torch
import torch.nn.functional as F
from picture_sets import TEN_CLASSES, parser_for
from PIL import Image
from torch import nn

import vca_gen
from vca_gen.commands.main import main as command
from vca_gen.data import small_sets
from vca_gen.runtime.tables import Table

CLASSES = TEN_CLASSES.split()[1::2]


def read(folder, sizes):
    files = [(path, label) for label, name in enumerate(CLASSES) for path in sorted(folder.glob(f"{name}/*.png"))]
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    files = [each for label, size in enumerate(sizes) for each in [own for own in files if own[1] == label][:size]]
    images = np.stack([np.asarray(Image.open(path).convert("RGB")) for path, _ in files])
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor([label for _, label in files])


def shifted(images):
    """Each picture moved by up to 4 px, and half of them mirrored."""
    padded = F.pad(images.float(), (4,) * 4, mode="reflect")
    corners = torch.randint(9, (len(images), 2))
    moved = torch.stack([each[:, y : y + 32, x : x + 32] for each, (y, x) in zip(padded, corners, strict=True)])
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, moved.flip(-1), moved)


def balanced_accuracy(images, labels, test, steps):
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, len(CLASSES)))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for batch in torch.randint(len(images), (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(network(images[batch] / 255), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    is_right = network.eval()(test[0] / 255).argmax(1) == test[1]
    return statistics.mean(is_right[test[1] == label].float().mean().item() for label in range(len(CLASSES)))


def samples_of(flags, pictures, is_balanced):
    """What --fill-to gives from a run on the set."""
    run, filled = (flags.folder / "unequal" / f"{name}-{is_balanced}" for name in ("run", "filled"))
    if not (filled / "metadata.jsonl").exists():
        unwatched = {"keep_best": False, "sample_every": 0, "val_every": 10**6, "decode_workers": 0}
        length = {"max_minutes": flags.minutes, "max_steps": flags.max_steps, "balance_classes": is_balanced}
        vca_gen.train(data_path=pictures, run_dir=run, auto=True, **length, **unwatched)
        drawing = ["--fill-to", str(flags.sizes[0])]
        command(["sample", str(run), "--class-folders", "--sample-dir", str(filled), *drawing])
    return read(filled, [flags.sizes[0]] * len(CLASSES))


def main(flags):
    images, labels = read(flags.cifar / "train", flags.sizes)
    test, pictures = read(flags.cifar / "test", [100] * len(CLASSES)), flags.folder / "unequal" / "pictures"
    if not pictures.exists():
        small_sets.write_class_folders(pictures, images.permute(0, 2, 3, 1).numpy(), labels, CLASSES)
    torch.manual_seed(0)
    lacking = [flags.sizes[0] - size for size in flags.sizes]
    repeated = torch.cat([(labels == label).nonzero()[:, 0].repeat(more)[:more] for label, more in enumerate(lacking)])
    additions = {
        "nothing": (images[:0], labels[:0]),
        "shifted copies": (shifted(images[repeated]), labels[repeated]),
        "samples": samples_of(flags, pictures, False),
        "samples, under --balance-classes": samples_of(flags, pictures, True),
    }
    halves = zip(additions["shifted copies"], additions["samples, under --balance-classes"], strict=True)
    additions["half copies, half those samples"] = [torch.cat([first[::2], second[::2]]) for first, second in halves]
    rows = []
    for name, (more, their_labels) in additions.items():
        found = []
        for seed in range(3):
            torch.manual_seed(seed)
            whole = torch.cat([images.float(), more.float()]), torch.cat([labels, their_labels])
            found.append(100 * balanced_accuracy(*whole, test, flags.classifier_steps))
        rows.append({"topped up with": name, "added": len(more), "accuracy": " ".join(f"{each:.1f}" for each in found)})
    print(Table(rows, ["The balanced accuracy in percent, for three seeds of the classifier."]).as_text())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--sizes", type=int, nargs=5, default=[500, 500, 500, 20, 20], help="The largest comes first.")
    parser.add_argument("--minutes", type=float, default=4, help="The time of each of the two runs.")
    parser.add_argument("--max-steps", type=int, default=10**6, help="Ends each run sooner than its time does.")
    parser.add_argument("--classifier-steps", type=int, default=500, help="Each is of 64 pictures.")
    main(parser.parse_args())
