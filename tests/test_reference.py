"""Parity with the original DiT and SiT, and with VCA's definition. reference_numbers.py explains the numbers."""

import pytest
from reference_numbers import ORIGINALS, OURS, disagreements, ours_and_the_originals, ours_on_seeded_inputs
from safetensors.torch import load_file


def test_the_numbers_that_were_recorded_in_agreement_with_the_originals():
    found, recorded = ours_on_seeded_inputs(), load_file(OURS)
    assert found.keys() == recorded.keys() and not disagreements(found, recorded)


@pytest.mark.skipif(not ORIGINALS.is_dir(), reason="the originals' own numbers are not beside this checkout")
def test_the_originals_own_numbers():
    ours, theirs = ours_and_the_originals()
    assert len(theirs) == 37 and not disagreements(ours, theirs)
