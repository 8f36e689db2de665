"""Fixtures for the inference tests."""

import pytest

from posterax.inference import goodness_of_fit
from posterax.inference.table import eager_driver, source


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink the block sizes of `weigh`, so that a small table spans several blocks."""
    monkeypatch.setattr(eager_driver, "_BLOCK_ELEMENTS", 6000)
    monkeypatch.setattr(eager_driver, "_BATCH_ELEMENTS", 2**12)
    monkeypatch.setattr(source, "_CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr(goodness_of_fit, "_BLOCK_ELEMENTS", 300)
