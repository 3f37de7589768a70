"""Measures whether the scorer tells the truth, on CIFAR-100 and Fashion-MNIST.

Run it as `python benchmarks/photographs/scorer_truth.py FOLDER CIFAR`. It trains a run on each set, and the same
command again goes on where it stopped. It then counts how often the scorer orders two checkpoints as DINOv2 does, calls
spoilt pictures near to real ones, misses copies, and accuses pictures that are none.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from judged_runs import add_flags_of_the_judge, judged_run
from picture_sets import as_pictures, parser_for, real_pictures
from torchvision.transforms.functional import gaussian_blur

from vca_gen import Gaussian, frechet_distance
from vca_gen.evaluation.generated_set import measure_samples, samples_in
from vca_gen.evaluation.metrics.features import FeatureConfig, load_extractor
from vca_gen.evaluation.scorer.findings import looks_real
from vca_gen.evaluation.scorer.samples import Samples
from vca_gen.evaluation.scorer.scorer import Scorer
from vca_gen.evaluation.scorer.yardsticks import spectrum_noise
from vca_gen.runtime.tables import Table


def grainy(images, levels):
    return (images + levels * torch.randn(images.shape)).round().clamp(0, 255).byte()


def as_a_model_copies(images):
    """Half are mirrored, and all are a little blurred and grainy."""
    mirrored = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, images.flip(-1))
    return grainy(gaussian_blur(mirrored, 3, 0.5), 6)


def spoilt(real, of_steps):
    """Noise, blur, grain, and the blobs of a run's first checkpoints."""
    yield spectrum_noise(real, range(len(real)))
    yield torch.randint_like(real, 256)
    yield from (gaussian_blur(real, 7, sigma) for sigma in (0.6, 1, 2))
    yield F.interpolate(F.avg_pool2d(real.float(), 4), real.shape[2:], mode="bilinear").byte()
    yield grainy(real, 20)
    yield from (each["images"][: len(real)] for each in list(of_steps.values())[:3])


def judged_gaps(real, of_steps):
    """For each pair of steps between which the judge sees a gap, whether the first is the nearer. A gap is three
    standard errors, which are found from the two halves of each step's samples."""
    reference = Gaussian.fit(real)

    def distance(features):
        return frechet_distance(Gaussian.fit(features), reference)

    whole = {step: distance(each["features"]) for step, each in of_steps.items()}
    halves = [[distance(half) for half in each["features"].chunk(2)] for each in of_steps.values()]
    error = math.sqrt(sum((first - second) ** 2 / 4 for first, second in halves) / len(halves))
    pairs = itertools.combinations(whole, 2)
    return {(a, b): whole[a] < whole[b] for a, b in pairs if abs(whole[a] - whole[b]) > 3 * math.sqrt(2) * error}


def measure(flags, extractor, kind, count):
    judge_of_real, of_steps = judged_run(flags, kind, count)
    images, labels, _ = real_pictures(flags.cifar, kind, count)
    trained, size = count - min(count // 10, 1000), flags.samples
    (pictures, shapes), fresh, fresh_labels = (
        as_pictures(images[:count], labels[:count]),
        images[count:],
        labels[count:],
    )
    parts = pictures.only(torch.arange(trained)), pictures.only(torch.arange(trained, count))
    scorer = Scorer(*parts, extractor, shapes, None)

    def report(batch, own_labels):
        found = measure_samples(batch, [extractor], shapes) | {"labels": own_labels}
        return scorer.report(samples_in(found, found[f"{extractor.metric}.main"]))

    def is_accused(copies):
        chosen, copied = torch.randperm(len(fresh))[: size - copies], torch.randint(trained, (copies,))
        batch = torch.cat([fresh[chosen], as_a_model_copies(images[copied])]) if copies else fresh[chosen]
        own, zeros = torch.cat([fresh_labels[chosen], labels[copied]]), torch.zeros(size).long()
        return scorer.copy_finder.report(
            Samples(zeros, zeros, batch, own, zeros, zeros.bool()), True
        ).is_copying_anywhere

    ours = {
        step: report(each["images"][:size], each["labels"][:size]).score.distance for step, each in of_steps.items()
    }
    gaps = judged_gaps(judge_of_real, of_steps)
    return {
        "pairs ordered as by the judge": [(ours[a] < ours[b]) == nearer for (a, b), nearer in gaps.items()],
        "spoilt sets called near": [
            looks_real(report(each, fresh_labels[:size])) for each in spoilt(fresh[:size], of_steps)
        ],
        "real sets called near": [looks_real(report(fresh[:size], fresh_labels[:size]))],
        "10% copies called out": [is_accused(math.ceil(size / 10)) for _ in range(flags.trials)],
        "no copies, but accused": [is_accused(0) for _ in range(flags.trials)],
    }


def main(flags):
    torch.manual_seed(0)
    extractor = load_extractor(FeatureConfig(features=flags.features), torch.device("cpu"))
    found = {
        f"{kind}, {count:,}": measure(flags, extractor, kind, count) for kind in flags.kinds for count in flags.counts
    }
    sets = list(found.values())
    found["all"] = {title: [outcome for each in sets for outcome in each[title]] for title in sets[0]}
    rows = [
        {"set": name} | {title: f"{sum(own)} of {len(own)}" for title, own in each.items()}
        for name, each in found.items()
    ]
    print(Table(rows).as_text())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    add_flags_of_the_judge(parser)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 200, 400, 800, 1400, 2400], help="Of each run.")
    parser.add_argument("--features", default="resnet18", help="Those of the scorer.")
    parser.add_argument("--samples", type=int, default=256, help="The samples of each of its scores.")
    parser.add_argument("--trials", type=int, default=20, help="Sets with copies, and as many with none.")
    main(parser.parse_args())
