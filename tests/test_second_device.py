"""Each main feature on a simulated second device, so that a tensor on the wrong device fails without a GPU."""

import numpy as np
import pytest
import torch
from features import FEATURES
from second_device import SECOND, second_device

import vca_gen


def test_the_simulation_refuses_what_a_gpu_would():
    with second_device():
        here, there = torch.ones(2), torch.nn.Linear(2, 2).to(SECOND)(torch.ones(2, device=SECOND)).detach()
        assert (there.device, there.cpu().device.index, (there * torch.tensor(2)).device) == (SECOND, None, SECOND)
        for mistake in (lambda: here + there, lambda: torch.allclose(here, there), lambda: here[there.long() * 0]):
            with pytest.raises(RuntimeError, match="two devices"):
                mistake()
        with pytest.raises(TypeError):
            there.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_a_feature_keeps_its_tensors_on_one_device(feature, data, vae_folder, teacher):
    with second_device():
        pictures = feature(data, vae=vae_folder, teacher=teacher)
        assert vca_gen.Pipeline.from_pretrained("run").device == SECOND
    assert all(np.isfinite(each).all() and each.std() > 0 for each in pictures)
