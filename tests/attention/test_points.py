import itertools

import pytest
import torch
from scipy.spatial.distance import cdist

from vca_gen import UserError, VisualContrastAttention
from vca_gen.attention.points import cells_of


def layer_of(**options):
    torch.manual_seed(0)
    return VisualContrastAttention(16, 2, pool=(2, 2), **{"local": False} | options).double()


def test_cells_are_those_of_farthest_point_sampling():
    points = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)).double()
    centres = [int(points[:, 0].argmin())]
    while len(centres) < 6:
        centres.append(cdist(points, points[centres]).min(1).argmax())
    found = cells_of(points[None], torch.ones(1, 50, dtype=torch.bool), 6)
    assert found[0].tolist() == cdist(points, points[centres]).argmin(1).tolist()


def test_four_clusters_give_what_the_grid_s_four_cells_give():
    layer, tokens = layer_of(), torch.randn(2, 16, 16).double()
    # Sampling reaches these places in this order, which is that of the grid's cells.
    places = [0.0, 100.0, 50.0, 20.0]
    coordinates = torch.tensor([[places[r // 2 * 2 + c // 2]] for r, c in itertools.product(range(4), repeat=2)])
    torch.testing.assert_close(layer(tokens, coordinates=coordinates.expand(2, 16, 1)), layer(tokens, (4, 4)))


@pytest.mark.parametrize("options", [{}, {"stages": "second"}, {"joint": False}])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_order_and_padding_change_nothing_even_on_a_lattice_full_of_ties(options, count):
    layer = layer_of(**options)
    tokens, coordinates = torch.randn(3, count, 16).double(), torch.randint(4, (3, count, 2))
    expected, order = layer(tokens, coordinates=coordinates), torch.randperm(count + 5)
    tokens, coordinates, mask, expected = (
        torch.nn.functional.pad(each, (0, 0, 0, 5), value=filler)[:, order]
        for each, filler in (
            (tokens, torch.nan), (coordinates.double(), torch.nan), (torch.ones(3, count, 1), 0), (expected, 0),
        )
    )  # fmt: skip
    found = layer(tokens, coordinates=coordinates, mask=mask[..., 0].bool())
    torch.testing.assert_close(found, expected)
    found.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("options", "inputs", "reason"),
    [
        ({"local": True}, {}, "local=False"),
        ({}, {"grid": (2, 2)}, "either a grid"),
        ({}, {"coordinates": torch.zeros(1, 5, 2)}, "coordinates must be"),
        ({}, {"coordinates": torch.full((1, 4, 2), torch.nan)}, "finite"),
        ({}, {"mask": torch.ones(1, 4)}, "booleans"),
        ({}, {"mask": torch.zeros(1, 4, dtype=torch.bool)}, "at least one"),
    ],
)
def test_bad_point_sets_are_refused(options, inputs, reason):
    with pytest.raises(UserError, match=reason):
        layer_of(**options)(torch.zeros(1, 4, 16).double(), **{"coordinates": torch.zeros(1, 4, 2)} | inputs)
