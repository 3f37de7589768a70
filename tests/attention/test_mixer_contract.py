"""What every registered mixer, and every shipped ablation, must do."""

import re

import pytest
import torch
from helpers import ROOT, cli, example_inputs, in_own_process, nano, relative_error, train_arguments

import vca_gen
from vca_gen.models.cost import multiply_adds
from vca_gen.runtime.settings.config_files import read_config, shipped_configs
from vca_gen.weights.card import LoadedWeights
from vca_gen.weights.exporters.export import export_weights
from vca_gen.weights.importers.original import foreign_card

VARIANTS = {name: {"attention": name} for name in vca_gen.list_attentions()}
VARIANTS |= {name: read_config(name) for name in shipped_configs() if name.startswith("attention/")}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def model_with(variant):
    return nano("SiT-Nano/2", input_size=(12, 10), depth=2, **VARIANTS[variant])


@every_variant
@pytest.mark.slow
def test_shapes_gradients_and_images_kept_apart(variant):
    model = model_with(variant)
    x, t, y = example_inputs(model)
    output = model(x.requires_grad_(), t, y)
    assert output.shape == x.shape
    output[1].square().sum().backward()
    assert x.grad[1].any() and not x.grad[[0, 2]].any()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or (parameter.grad.isfinite().all() and parameter.grad.any()), name
    assert multiply_adds(model.config) > 0


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_finite_and_close(variant, dtype):
    model = model_with(variant)
    inputs = example_inputs(model)
    with torch.autocast("cpu", dtype):
        output = model(*inputs).float()
    output.square().mean().backward()
    assert relative_error(output, model(*inputs)) < 0.05
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


@every_variant
@pytest.mark.slow
def test_blocks_compile_whole_and_share_one_graph(variant):
    model, graphs = model_with(variant), []
    inputs = example_inputs(model)
    expected = model(*inputs)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True, dynamic=False)
    # Traced blocks sum their pooling and their depthwise term in another order, which fp32 shows.
    assert relative_error(model(*inputs), expected) < 1e-5
    assert len(graphs) == len(model.config.attention.split(","))


@every_variant
def test_saves_and_loads(variant, tmp_path):
    model = model_with(variant)
    export_weights(
        tmp_path,
        LoadedWeights(foreign_card(model.config), model.state_dict(), tmp_path, "ema", recorded_origin="a test"),
    )
    inputs = example_inputs(model)
    assert torch.equal(vca_gen.load_model(tmp_path)(*inputs), model(*inputs))


@pytest.mark.parametrize("name", vca_gen.list_attentions())
@pytest.mark.slow
def test_learns_what_only_mixing_can_tell(name):
    """Every token must report the mean of all tokens, of which it holds a sixteenth."""
    from vca_gen.attention.registry import create_attention

    torch.manual_seed(0)
    mixer = create_attention(name, vca_gen.Site(16, 2, (4, 4)))
    optimizer = torch.optim.Adam(mixer.parameters(), 1e-2)
    for _ in range(150):
        tokens = torch.randn(16, 16, 16)
        loss = (mixer(tokens, (4, 4))[..., 0] - 4 * tokens[..., 0].mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.6  # A token alone can reach 15/16.


def test_patterns_count_blocks_from_one():
    kinds = [type(block.attn).__name__[0] for block in nano(**VARIANTS["attention/vca-odd-blocks"]).blocks]
    assert kinds == ["V", "S", "V", "S"]


@pytest.mark.slow
def test_the_manual_s_own_mixer_trains_and_samples(data, tmp_path, capsys):
    example = re.search(r"```python\n(# my_mixer.py.*?)```", (ROOT / "docs" / "attention.md").read_text(), re.S)[1]
    assert len(example.splitlines()) <= 20
    (tmp_path / "my_mixer.py").write_text(example)
    flags = ["--plugin", "my_mixer", "--attention", "pooled", "--attention-options", "size=1", "--max-steps", 2]
    in_own_process(*train_arguments(data, "run", *flags))
    in_own_process("sample", "--plugin", "my_mixer.py", "--ckpt", "run", "--num-sampling-steps", 2)
    with pytest.raises(AssertionError):
        cli("sample", "--ckpt", "run")
    assert "--plugin" in capsys.readouterr().err
