import pytest
import torch
import torch.nn.functional as F
from helpers import nano

from vca_gen import Site, UserError
from vca_gen.attention.registry import create_attention
from vca_gen.commands.contrast_maps import contrast_layers

GRIDS = [(4, 6), (5, 7), (1, 3)]


def same_stripe(grid):
    """For the bands of rows and then those of columns: whether two tokens share one."""
    bands = torch.cartesian_prod(*map(torch.arange, grid)).T // 2
    return bands[:, :, None] == bands[:, None, :]


@pytest.mark.parametrize("grid", GRIDS)
def test_softmax_stripes_are_masked_attention(grid):
    torch.manual_seed(0)
    layer = create_attention("cswin", Site(24, 3, grid), {"inner": "softmax", "local": False})
    tokens = torch.randn(2, grid[0] * grid[1], 24)
    heads = F.scaled_dot_product_attention(*layer.heads(layer.qkv(tokens)), same_stripe(grid)[[0, 0, 1]])
    torch.testing.assert_close(layer(tokens, grid), layer.proj(heads.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("grid", GRIDS)
def test_with_vca_a_token_sees_its_cross_and_nothing_else(grid):
    torch.manual_seed(0)
    layer = create_attention("cswin", Site(16, 2, grid))
    tokens = torch.randn(grid[0] * grid[1], 16)
    reach = torch.autograd.functional.jacobian(lambda x: layer(x[None], grid)[0, :, 0], tokens).abs().sum(-1) > 0
    assert torch.equal(reach, same_stripe(grid).any(0))


def test_stripes_have_no_contrast_maps():
    with pytest.raises(UserError, match="no Stage I contrast"):
        contrast_layers(nano(attention="cswin"), None)


def test_one_head_is_refused():
    with pytest.raises(UserError, match="two heads"):
        create_attention("cswin", Site(16, 1, (4, 4)))
