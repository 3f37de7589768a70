"""The scorer's figures against independent versions, and the claims that it makes of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scenes import CPU, bursts, grainy, in_memory, scenes
from torchvision.transforms.functional import gaussian_blur

from vca_gen import kernel_distance
from vca_gen.evaluation.generated_set import measure_samples, samples_in
from vca_gen.evaluation.metrics.features import FeatureConfig, load_extractor
from vca_gen.evaluation.metrics.fidelity import KernelDistance
from vca_gen.evaluation.metrics.resnet import sides_for_resnet
from vca_gen.evaluation.scorer.findings import findings, looks_real
from vca_gen.evaluation.scorer.recognition import Tally, failing_classes, mean_over_classes
from vca_gen.evaluation.scorer.scorer import Scorer
from vca_gen.evaluation.scorer.yardsticks import spectrum_noise


def points(count, seed, shift=0.0):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)) + shift


def test_the_kernel_distance_is_torch_fidelity_s():
    samples, reference = points(70, 0, 0.4), points(70, 1)
    assert KernelDistance(reference)(samples).value == pytest.approx(kernel_distance(samples, reference)[0])


@pytest.mark.parametrize("shift", [0, 0.5])
def test_its_error_is_its_spread_and_its_mean_does_not_follow_the_count(shift):
    few, many = (
        np.array([KernelDistance(points(150, seed + 500))(points(count, seed, shift)) for seed in range(300)])
        for count in (20, 100)
    )
    assert few[:, 0].mean() == pytest.approx(many[:, 0].mean(), abs=0.2 * few[:, 0].std())
    assert all(0.85 < np.sqrt((each[:, 1] ** 2).mean()) / each[:, 0].std() < 1.6 for each in (few, many))


def test_the_noise_has_each_picture_s_spectrum_and_nothing_of_its_shape():
    images = scenes(20, width=21) // 3 + 85
    noise = spectrum_noise(images, range(20))
    ours, theirs = (torch.fft.fft2(each.float()).abs() for each in (noise, images))
    assert (ours - theirs).abs().max() < 0.01 * theirs.max() and (noise.float() - images).abs().mean() > 15


def test_recognition_is_the_mean_over_classes_and_names_those_that_fail():
    samples, real = (
        {0: Tally(185, 185), 1: Tally(0, 15), 2: Tally(1, 15)},
        {0: Tally(9, 10), 1: Tally(2, 2), 2: Tally(1, 20)},
    )
    assert mean_over_classes({0: samples[0], 1: samples[1]}).value == 0.5
    assert failing_classes(samples, real) == [1]  # The classifier cannot recognise real pictures of the last either.


@pytest.mark.parametrize(
    ("sides", "seen"),
    [((8, 8), (64, 64)), ((64, 64), (128, 128)), ((256, 256), (256, 256)), ((1024, 4096), (256, 1024))],
)
def test_resnet_sees_pictures_at_a_size_that_suits_them(sides, seen):
    assert sides_for_resnet(*sides) == seen


@pytest.mark.slow
def test_resnet18_gives_what_timm_does(resnet):
    import timm

    images, model = scenes(2, side=224), timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(model)).transforms[-1]
    ours = load_extractor(FeatureConfig(features="resnet18"), CPU)(images)["main"]
    assert torch.allclose(ours, model(normalise(images / 255)), atol=1e-3)


def mosaics(count, seed):
    """Blocks of flat colour, whose sharp edges noise does not have."""
    coarse = torch.randint(256, (count, 3, 4, 4), generator=torch.Generator().manual_seed(seed)).byte()
    return F.interpolate(coarse, 16)


@pytest.fixture(scope="module")
def scorer():
    extractor = load_extractor(FeatureConfig(features="filters"), CPU)
    (training, shapes), held_out = in_memory(mosaics(600, 0)), in_memory(mosaics(60, 1))[0]
    return Scorer(training, held_out, extractor, shapes, None)


def report_of(scorer, images, sees_objects=True):
    extractor = scorer.yardsticks.extractor
    extractor.sees_objects = sees_objects
    measured = measure_samples(images, [extractor], scorer.copy_finder.store.shapes)
    return scorer.report(
        samples_in(measured | {"labels": torch.zeros(len(images)).long()}, measured["fd_filters.main"])
    )


def test_real_pictures_are_called_near_only_by_features_that_see_objects_and_on_enough_samples(scorer):
    assert "near to real" in findings(report_of(scorer, mosaics(500, 2)), ["a"])[0]
    assert "cannot say whether" in findings(report_of(scorer, mosaics(500, 2), sees_objects=False), ["a"])[0]
    assert not looks_real(report_of(scorer, mosaics(4, 2)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda images: gaussian_blur(images, 3, 0.5), "smoother"),
        (lambda images: grainy(images, 30), "grainier"),
        (lambda images: spectrum_noise(images, range(len(images))), "can be told from real"),
        (lambda images: images[:1].expand(300, -1, -1, -1), "real pictures"),
        (lambda _: mosaics(600, 0)[:300], "Copies lower"),
    ],
)
def test_blur_noise_and_copies_are_not_called_near(scorer, spoil, words):
    report = report_of(scorer, spoil(mosaics(300, 2)))
    assert not looks_real(report) and words in findings(report, ["a"])[0]


def test_held_out_pictures_that_were_trained_on_are_no_yardstick():
    training, shapes = in_memory(scenes(100))
    extractor = load_extractor(FeatureConfig(features="pixels"), CPU)
    partly, wholly = (
        Scorer(
            training,
            in_memory(torch.cat([grainy(scenes(100)[:20], 3), scenes(9, 1)[:new]]))[0],
            extractor,
            shapes,
            None,
        )
        for new in (7, 0)
    )
    assert partly.yardsticks.is_held_out and len(partly.yardsticks.real.features) == 7
    assert not wholly.yardsticks.is_held_out and len(wholly.yardsticks.reference.features) == 90


@pytest.mark.parametrize("shots", [4, 8])
def test_bursts_do_not_set_new_scenes_apart_from_real_ones(shots):
    extractor, scores = load_extractor(FeatureConfig(features="filters"), CPU), []
    for seed in range(4):
        (training, shapes), held_out = in_memory(bursts(30, shots, seed)), in_memory(bursts(5, shots, seed + 10))[0]
        distance = report_of(Scorer(training, held_out, extractor, shapes, None), bursts(128, 1, seed + 20)).distance
        scores += [each.value / each.error for each in (distance.samples, distance.real)]
    assert np.abs(scores).max() < 3 and abs(np.mean(scores)) < 1
