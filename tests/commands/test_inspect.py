import pytest
from helpers import cli, train


@pytest.mark.slow
def test_inspect_counts_and_draws(data, sit_run, tmp_path, capsys):
    cli("inspect", "--config", "dit-s-2")
    assert "33,606,944" in capsys.readouterr().out
    cli("inspect", sit_run, "--out", "generated.png", "--num-sampling-steps", 3)
    cli("inspect", sit_run, "--image", data / "dog" / "000.png", "--out", "given.png")
    assert (tmp_path / "generated.png").read_bytes() != (tmp_path / "given.png").read_bytes()


def test_a_flow_map_is_inspected_at_its_own_guidance(data):
    train(data, "run", "--objective", "flow-map", "--objective-options", "cfg_scale=2", "--max-steps", 1)
    cli("inspect", "run", "--maps", "--blocks", 0, "--noise-levels", 0.5)
