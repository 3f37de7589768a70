"""KID, density, coverage and pretrained features, each against an independent version."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from torch_fidelity.metric_kid import kid_features_to_metric

from vca_gen import Gaussian, UserError, density_and_coverage, frechet_distance, kernel_distance
from vca_gen.evaluation.metrics.features import FeatureConfig, load_extractor
from vca_gen.evaluation.metrics.frechet import frechet_distance_of_points

CPU = torch.device("cpu")


def two_sets(seed, counts=(70, 50), size=12):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, size, generator=generator) + 0.3 * index for index, count in enumerate(counts)]


def noise_images(count, seed=0):
    return torch.randint(256, (count, 3, 6, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(3))
def test_kid_agrees_with_torch_fidelity(seed):
    sets = two_sets(seed)
    theirs = kid_features_to_metric(*sets, kid_subset_size=40, verbose=False)
    assert kernel_distance(*sets, size=40) == pytest.approx(tuple(theirs.values()), rel=1e-4)


def test_kid_of_a_case_worked_by_hand():
    assert kernel_distance(torch.tensor([[0.0], [1.0]]), torch.tensor([[1.0], [2.0]])) == (9.5, 0)


@pytest.mark.parametrize("seed", range(4))
def test_density_and_coverage_agree_with_brute_force(seed):
    samples, real = two_sets(seed, (1100, 60))
    samples[:30] = real[:30]  # These lie on the edges of other images' balls.
    inside = cdist(samples, real) < np.sort(cdist(real, real))[:, 5]
    assert density_and_coverage(samples, real) == pytest.approx((inside.sum(1).mean() / 5, inside.any(0).mean()))


@pytest.mark.parametrize("counts", [(5, 9), (4, 40), (30, 40)])
def test_the_distance_of_few_points_is_that_of_their_gaussians(counts):
    sets = two_sets(0, counts)
    assert frechet_distance_of_points(*sets) == pytest.approx(frechet_distance(*map(Gaussian.fit, sets)), rel=1e-6)


def pretrained(name):
    try:
        return load_extractor(FeatureConfig(features=f"timm:{name}"), CPU)
    except UserError as error:
        pytest.skip(f"The hub did not give it: {error}")


@pytest.mark.slow
def test_a_timm_model_gives_what_timm_does():
    import timm

    extractor, images = pretrained("resnet50.a1_in1k"), F.interpolate(noise_images(2), 224)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(model)).transforms[-1]
    expected = model.forward_head(model.forward_features(normalise(images / 255)), pre_logits=True)
    assert torch.allclose(extractor(images)["main"], expected, atol=1e-4) and expected.shape == (2, 2048)


@pytest.mark.slow
def test_a_vit_of_transformers_gives_the_class_token_that_its_classifier_reads():
    from transformers import ViTForImageClassification

    extractor, images = pretrained("google/vit-base-patch16-224"), F.interpolate(noise_images(1), 224)
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    with torch.no_grad():
        assert torch.allclose(model.classifier(extractor(images)["main"]), model(images / 127.5 - 1).logits, atol=1e-3)


def test_a_folder_of_timm_s_files_takes_another_size_and_a_wrong_name_is_told():
    import timm

    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "own", safe_serialization=True)
    usual, small = (load_extractor(FeatureConfig(features=name), CPU) for name in ("timm:own", "TIMM:own@32"))
    assert usual(noise_images(2))["main"].shape == small(noise_images(2))["main"].shape == (2, 64)
    assert usual.fingerprint["weights"] != small.fingerprint["weights"]
    with pytest.raises(UserError, match=r"Did you mean 'resnet50\.a1_in1k'"):
        load_extractor(FeatureConfig(features="timm:resnett50.a1_in1k"), CPU)
