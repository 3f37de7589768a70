import pytest
import torch
from helpers import diffusers_dit, example_inputs, nano, relative_error

import vca_gen
from vca_gen.models.building import empty_model, fresh_model
from vca_gen.models.config import MODEL_NAMES, ModelConfig, shape_of
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.settings.config_files import read_config


def config_of(name, attention, **options):
    return ModelConfig.parse(shape_of(name) | {"attention": attention, "attention_options": options})


@pytest.mark.parametrize(
    ("name", "attention", "count"),
    [
        ("DiT-S/2", "softmax", 32_963_360),
        ("DiT-S/2", "vca", 33_606_944),
        ("DiT-B/2", "softmax", 130_512_416),
        ("DiT-L/2", "softmax", 458_102_816),
        ("SiT-XL/2", "softmax", 675_129_632),
    ],
)
def test_exact_parameter_counts(name, attention, count):
    assert parameter_count(empty_model(config_of(name, attention))) == count


@pytest.mark.parametrize(
    ("size", "millions", "softmax_cost", "vca_cost"),
    [
        ("S/8", 33.8, 0.4, 0.4),
        ("S/4", 33.6, 1.4, 1.5),
        ("S/2", 33.6, 6.1, 6.0),
        ("B/8", 132.2, 1.4, 1.5),  # The paper prints 132.1 for 132.16.
        ("B/4", 131.8, 5.6, 5.8),
        ("B/2", 131.8, 23.0, 22.9),
    ],
)
@pytest.mark.slow
def test_the_papers_configs_give_the_published_costs(size, millions, softmax_cost, vca_cost):
    recipe = read_config(f"dit-{size.replace('/', '-')}")
    config = config_of(recipe["model"], recipe["attention"], **recipe["attention_options"])
    assert round(parameter_count(empty_model(config)) / 1e6, 1) == millions
    assert round(multiply_adds(config) / 1e9, 1) == vca_cost
    assert round(multiply_adds(config_of(recipe["model"], "softmax")) / 1e9, 1) == softmax_cost


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if "Nano" in name])
def test_a_fresh_model_outputs_zero_in_its_family_s_shape(name):
    model = vca_gen.create_model(name, input_size=(32, 64), in_channels=5, num_classes=3)
    output = model(torch.randn(2, 5, 32, 64), torch.rand(2), torch.tensor([0, 3]))
    assert output.shape == (2, 10 if name.startswith("DiT") else 5, 32, 64)
    assert not output.any()


def test_initialisation_spares_vca_s_own_parameters():
    attention = vca_gen.create_model("DiT-Nano/2").blocks[1].attn
    assert 0.95 < attention.embedding.std() < 1.05
    assert 0.07 < attention.stage2.lambda_vectors.std() < 0.13
    assert attention.local.bias.any() and not attention.qkv.bias.any()
    assert attention.qkv.weight.abs().max().item() == pytest.approx((6 / (64 + 192)) ** 0.5, rel=0.01)


def test_variants_of_one_seed_share_the_weights_they_both_have():
    first, second, wrapped = (
        fresh_model(config_of("DiT-Nano/2", name), 7).state_dict() for name in ("softmax", "vca", "ei")
    )
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert torch.equal(first["blocks.2.attn.qkv.weight"], wrapped["blocks.2.attn.inner.qkv.weight"])
    assert not torch.equal(first["blocks.0.mlp.fc1.weight"], first["blocks.1.mlp.fc1.weight"])


def test_the_softmax_backbone_is_diffusers_dit_once_its_two_quirks_are_undone(tmp_path):
    theirs = diffusers_dit(norm_eps=1e-6)
    theirs.save_pretrained(tmp_path)
    for block in theirs.transformer_blocks:
        block.norm1.emb.time_proj.downscale_freq_shift = 0
    ours = nano(attention="softmax")
    ours.load_state_dict(vca_gen.load_model(tmp_path).state_dict())
    inputs = example_inputs(ours)
    assert relative_error(ours(*inputs), theirs(*inputs).sample) < 1e-5


def test_wrong_names_and_sizes_are_named():
    with pytest.raises(vca_gen.UserError, match="Did you mean 'DiT-S/2'"):
        vca_gen.create_model("dit-s/2")
    with pytest.raises(vca_gen.UserError, match="patch size 4 does not divide"):
        vca_gen.create_model("DiT-Nano/4", input_size=10)


def test_a_mixer_keeps_the_weights_that_it_sets_in_init_weights():
    @vca_gen.register_attention("gated")
    class Gated(vca_gen.ProjectedMixer):
        def __init__(self, site, _options):
            super().__init__(site.dim, site.num_heads)
            self.gate = torch.nn.Linear(site.dim, 1)

        def init_weights(self):
            torch.nn.init.zeros_(self.gate.weight)
            self.gate.bias.data.fill_(3)

    mixers = []
    for name in ("gated", "softmax"):
        torch.manual_seed(0)
        mixers.append(vca_gen.create_model("DiT-Nano/2", attention=name).blocks[1].attn)
    assert not mixers[0].gate.weight.any() and mixers[0].gate.bias.tolist() == [3]
    assert torch.equal(mixers[0].qkv.weight, mixers[1].qkv.weight) and not mixers[0].qkv.bias.any()
