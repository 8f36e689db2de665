"""Sharded execution on virtual CPU devices, in subprocesses that run `mesh_worker`."""

import socket
import subprocess
import sys

import pytest

import posterax as pax
from tests.inference.problems import KEY, SCALAR_PROBLEM


def assert_workers_pass(*argument_lists):
    command, options = (
        [sys.executable, "-m", "tests.runtime.mesh_worker"],
        {"stdout": subprocess.PIPE, "text": True},
    )
    processes = [
        subprocess.Popen([*command, *arguments], **options) for arguments in argument_lists
    ]
    try:
        assert all("passed" in process.communicate(timeout=600)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.sweep
def test_results_match_on_four_devices():
    assert_workers_pass([])


@pytest.mark.sweep
def test_results_match_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    assert_workers_pass([port, "0"], [port, "1"])


def test_importance_rejects_invalid_mesh():
    with pytest.raises(TypeError, match="one axis"):
        pax.importance(SCALAR_PROBLEM, 1.0, key=KEY, mesh=4)
