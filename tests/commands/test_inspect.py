import pytest
from helpers import cli


@pytest.mark.slow
def test_inspect_counts_and_draws(data, sit_run, tmp_path, capsys):
    cli("inspect", "--config", "dit-s-2")
    assert "33,606,944" in capsys.readouterr().out
    cli("inspect", sit_run, "--out", "generated.png", "--num-sampling-steps", 3)
    cli("inspect", sit_run, "--image", data / "dog" / "000.png", "--out", "given.png")
    assert (tmp_path / "generated.png").read_bytes() != (tmp_path / "given.png").read_bytes()
