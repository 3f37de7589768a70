import copy
import runpy

import pytest
import timm
import torch
from helpers import ROOT, diffusers_dit
from torch.utils.flop_counter import FlopCounterMode

from vca_gen import UserError, VisualContrastAttention, swap_attention
from vca_gen.models.cost import parameter_count

SWIN = "swin_tiny_patch4_window7_224"
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 3}


def test_deit_tiny_comes_to_six_million_parameters():
    model = timm.create_model("deit_tiny_patch16_224")
    assert round(parameter_count(model) / 1e6, 1) == 5.7
    assert round(parameter_count(swap_attention(model)) / 1e6, 1) == 6.0


@pytest.mark.parametrize(
    ("name", "options"),
    [("vit_tiny_patch16_224", {"qkv_bias": False, "reg_tokens": 2}), ("deit_tiny_distilled_patch16_224", {})],
)
def test_a_timm_model_keeps_its_projections_and_trains(name, options):
    model = timm.create_model(name, **SMALL, **options)
    before = copy.deepcopy(model.blocks[1].attn)
    layer = swap_attention(model).blocks[1].attn.vca
    assert torch.equal(layer.qkv.weight, before.qkv.weight) and torch.equal(layer.proj.bias, before.proj.bias)
    model(torch.randn(2, 3, 32, 32)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_grid_follows_the_image_also_in_a_copy():
    model = copy.deepcopy(swap_attention(timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **SMALL)))
    assert model(torch.randn(1, 3, 48, 16)).shape == (1, 3)
    assert model.blocks[0].attn.grid == (6, 2)


def flops(model):
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model).to("meta").eval()(torch.empty(1, 3, 224, 224, device="meta"))
    return counter.get_total_flops()


@pytest.mark.parametrize("name", [SWIN, "pvt_v2_b0"])
@pytest.mark.slow
def test_a_hierarchy_keeps_its_weights_and_its_cost_and_takes_any_image(name):
    free_size = {"strict_img_size": False} if name == SWIN else {}
    original = timm.create_model(name, depths=(2, 1, 1, 1), **free_size)
    model = swap_attention(copy.deepcopy(original))
    assert flops(model) == pytest.approx(flops(original), rel=0.05)
    before, after = original.state_dict(), model.state_dict()
    assert all(torch.equal(after[key], before[key]) for key in before if ".attn." not in key)
    stage = "layers" if name == SWIN else "stages"
    old, new = (each.get_submodule(f"{stage}.0.blocks.1.attn") for each in (original, model))
    assert torch.equal(new.vca.qkv.weight, old.qkv.weight if name == SWIN else torch.cat([old.q.weight, old.kv.weight]))
    assert torch.equal(new.vca.proj.weight, old.proj.weight)
    grids = []
    new.vca.register_forward_pre_hook(lambda _, inputs: grids.append(tuple(inputs[1])))
    model(torch.randn(2, 3, 96, 64)).square().sum().backward()
    assert grids == [(24, 16)] and all(parameter.grad is not None for parameter in model.parameters())


def test_a_budget_that_cannot_be_met_is_said(caplog):
    swap_attention(timm.create_model("pvt_v2_b0", depths=(1, 1, 1, 1), linear=True))
    assert "at the least" in caplog.text


def test_diffusers_dit():
    model = diffusers_dit()
    keys = model.transformer_blocks[3].attn1.to_k.weight.clone()
    layer = swap_attention(model, local=False).transformer_blocks[3].attn1.vca
    assert torch.equal(layer.qkv.weight[64:128], keys) and layer.local is None
    assert model(torch.randn(2, 4, 8, 8), torch.tensor([1, 2]), torch.tensor([0, 1])).sample.isfinite().all()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: timm.create_model("swinv2_tiny_window8_256", depths=(1, 1, 1, 1)), "version 1"),
        (lambda: timm.create_model(SWIN, depths=(1, 1, 1, 1), head_dim=(32, 32, 32, 8)), "do not add up"),
        (lambda: timm.create_model("vit_tiny_patch16_224", qk_norm=True, **SMALL), "norm"),
        (lambda: timm.create_model("vit_tiny_patch16_224", patch_drop_rate=0.5, **SMALL), "drops patches"),
        (lambda: swap_attention(timm.create_model("vit_tiny_patch16_224", **SMALL)), "already has VCA"),
    ],
)
def test_what_cannot_be_swapped_is_named_and_left_alone(build, reason):
    model = build()
    names = list(model.state_dict())
    with pytest.raises(UserError, match=reason):
        swap_attention(model)
    assert list(model.state_dict()) == names


@pytest.mark.slow
def test_the_example_classifier_learns_real_digits():
    assert runpy.run_path(ROOT / "docs" / "examples" / "swap_classifier.py")["train_and_test"](epochs=4) > 0.8


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "pvt_v2_b0", "vit_tiny_patch16_224"])
def test_a_detector_s_backbone_swaps_and_keeps_its_maps_shapes(name):
    small = {"depth": 3} if name.startswith("vit") else {"depths": (1, 1, 1, 1)}
    model, images = timm.create_model(name, features_only=True, **small).eval(), torch.randn(1, 3, 224, 224)
    shapes = [each.shape for each in model(images)]
    assert [each.shape for each in swap_attention(model, pool=2)(images)] == shapes
    assert sum(isinstance(each, VisualContrastAttention) for each in model.modules()) == len(shapes)
