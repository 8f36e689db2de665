"""Fixtures for the tests of accelerator code paths."""

import pytest

from posterax.inference.table import eager_driver


@pytest.fixture
def multiple_blocks(monkeypatch):
    """Shrink the block size, so that a small table is split into several blocks."""
    monkeypatch.setattr(eager_driver, "_BLOCK_ELEMENTS", 3000)
    monkeypatch.setattr(eager_driver, "_RESIDENT_BLOCK_FACTOR", 4)
