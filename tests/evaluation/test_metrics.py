import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist

from vca_gen.evaluation.metrics import manifolds
from vca_gen.evaluation.metrics.features import Inception
from vca_gen.evaluation.metrics.fidelity import inception_score
from vca_gen.evaluation.metrics.frechet import Gaussian, RunningMoments, frechet_distance


def fitted(points, batch=7):
    moments = RunningMoments()
    for rows in torch.as_tensor(points).split(batch):
        moments.add(rows)
    return moments.gaussian()


@pytest.mark.parametrize("seed", range(5))
def test_the_distance_s_closed_form_for_shared_axes(seed):
    torch.manual_seed(seed)
    axes = torch.linalg.qr(torch.randn(9, 9, dtype=torch.float64)).Q
    means, spreads = torch.rand(2, 2, 9, dtype=torch.float64)
    first, second = (Gaussian(mean, axes * spread**2 @ axes.T) for mean, spread in zip(means, spreads, strict=True))
    expected = (means[0] - means[1]).square().sum() + (spreads[0] - spreads[1]).square().sum()
    assert frechet_distance(first, second) == pytest.approx(expected.item(), rel=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_the_distance_is_scipy_s_at_any_batch_size_and_offset(seed):
    random = np.random.default_rng(seed)
    sets = [(1000 + random.normal(size=(60, 12)) @ random.normal(size=(12, 12))).astype(np.float32) for _ in range(2)]
    first, second = (np.cov(points.T, dtype=np.float64) for points in sets)
    gap = sets[0].mean(0, np.float64) - sets[1].mean(0, np.float64)
    expected = gap @ gap + np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert frechet_distance(fitted(sets[0], seed + 1), fitted(sets[1], 60)) == pytest.approx(expected, rel=1e-8)


def test_few_samples_give_a_finite_distance_and_zero_against_themselves():
    torch.manual_seed(0)
    first, second = (fitted(points) for points in torch.randn(2, 5, 300))
    assert frechet_distance(first, first) < 1e-8 < frechet_distance(first, second) < 1000


@pytest.mark.parametrize("seed", range(5))
def test_precision_and_recall_by_brute_force(seed, monkeypatch):
    monkeypatch.setattr(manifolds, "_ROWS", 16)
    random = np.random.default_rng(seed)
    samples, real = random.normal(0.5, 0.8, (70 + seed, 6)), random.normal(size=(50, 6))

    def share_inside(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(1).mean()

    ours = manifolds.precision_and_recall(torch.tensor(samples).float(), torch.tensor(real).float())
    assert ours == pytest.approx((share_inside(samples, real), share_inside(real, samples)))


def test_a_collapsed_model_is_precise_and_recalls_nothing():
    torch.manual_seed(0)
    real = torch.randn(200, 8)
    precision, recall = manifolds.precision_and_recall(real[0] + 0.01 * torch.randn(200, 8), real)
    assert precision == 1 and recall < 0.01


def test_class_sorted_samples_keep_their_inception_score_unless_file_order_is_asked():
    logits = 100 * torch.eye(20).repeat_interleave(1000, 0)
    assert inception_score(logits) == pytest.approx(20, rel=0.01)
    assert inception_score(logits, shuffle=False) == pytest.approx(5)


def test_spatial_features_are_channels_last_and_logits_have_no_bias(inception_weights):
    extractor, seen = Inception(torch.device("cpu"), inception_weights), []
    network = extractor.network
    network.Mixed_6d.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    features = extractor(torch.randint(256, (1, 3, 20, 20), dtype=torch.uint8))
    # The 1 x 1 branch comes first in the block's output.
    expected = [seen[0][0, channel, y, x].item() for y in range(17) for x in range(17) for channel in range(7)]
    assert features["spatial"][0].tolist() == expected and any(expected)
    assert torch.allclose(features["logits"], features["main"] @ network.fc.weight.T, atol=1e-4)
