"""Shared pytest fixtures. Tests and doctests run under strict rank and dtype promotion."""

import gc
import os
from pathlib import Path

import jax
import pytest

from posterax.runtime import platform, threads
from tests.references import enable_float64

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share any accelerator
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

MAX_MEMORY_MAP_COUNT = 35_000  # Linux allows a process 65,530


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator-forms",
        action="store_true",
        help="run every test through the accelerator's kernels, whatever the device",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--accelerator-forms"):
        for item in items:
            item.fixturenames.insert(0, "accelerator_forms")


def pytest_configure(config):
    """Share a persistent compilation cache among workers and runs: compilation dominates."""
    if not hasattr(config, "workerinput"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".jax_cache"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(autouse=True)
def limit_memory_maps():
    """Clear the compilation caches before their kernels exhaust the memory maps of the process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAP_COUNT:
        threads._compile.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def accelerator_forms(monkeypatch):
    """Select the accelerator kernels, with so little memory that tests span several tiles."""
    monkeypatch.setattr(platform, "_get_memory_bytes", lambda: 2**28)
    with platform.use_accelerator_forms():
        yield


@pytest.fixture
def float64():
    with enable_float64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    durations, listening = [], [True]

    def record_event(event, seconds, **details):
        if listening and event.endswith("backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield durations
    listening.clear()
