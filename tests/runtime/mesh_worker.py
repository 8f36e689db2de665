"""A script that compares every method with and without a mesh, in one process or in two."""

import sys

import jax
import numpy as np

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # only the CPU has virtual devices
if __name__ == "__main__" and len(sys.argv) > 1:
    port, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
elif __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)

from jax.sharding import Mesh
from numpy.testing import assert_allclose

import posterax as pax
from posterax.inference.table import eager_driver
from tests import references
from tests.filtering.models import FILTERED, YS, LinearGaussianChain, assert_matches_reference
from tests.inference import tables
from tests.inference.problems import (
    KEY,
    NONLINEAR_Y,
    build_nonlinear_problem,
    compute_nonlinear_reference,
)
from tests.noise.catalogue import NOISES

MESH = Mesh(jax.devices(), "draws")
PROBLEM = build_nonlinear_problem(NOISES["laplace"].build())


def assert_mesh_invariant(run_method):
    """Compare with the unsharded result. A single process also tests three devices under `jit`."""
    expected, results = run_method(None), [run_method(MESH)]
    if jax.process_count() == 1:
        results += [jax.jit(lambda: run_method(Mesh(jax.devices()[:3], "draws")))()]
    for post in results:
        for name in "mean", "std", "mcse", "log_evidence", "ess", "num_draws":
            assert_allclose(getattr(post, name), getattr(expected, name), 2e-4, 2e-6, err_msg=name)
    return expected, results[0]


def main():
    eager_driver._BLOCK_ELEMENTS = 6000
    assert MESH.size == 4
    unsharded, sharded = assert_mesh_invariant(
        lambda mesh: pax.importance(PROBLEM, NONLINEAR_Y, key=KEY, num_draws=600_011, mesh=mesh)
    )
    assert_allclose(sharded.draws.values, unsharded.draws.values, atol=1e-6)

    signals, values = tables.make_table(10_007)
    ys = tables.sample_observations(signals, 21, 0.5)
    ys[4, 1] = 1e6
    _, sharded = assert_mesh_invariant(
        lambda mesh: pax.weigh(signals, values, PROBLEM.noise, ys, keep=400, mesh=mesh)
    )
    assert np.all(abs(sharded.draws.mean - sharded.mean) < 0.25 * sharded.std)

    post = pax.solve(PROBLEM, NONLINEAR_Y, key=KEY, method="tempering", mesh=MESH)
    references.assert_within_errors(post, compute_nonlinear_reference(NOISES["laplace"]))
    ys = np.array([NONLINEAR_Y, -NONLINEAR_Y] * 5)
    post = pax.solve_batch(PROBLEM, ys, key=KEY, mesh=MESH)
    references.assert_within_errors(post.row(8), compute_nonlinear_reference(NOISES["laplace"]))
    assert np.all(abs(post.mean[9] + post.mean[8]) < 0.2 * post.std[8])
    assert_matches_reference(
        pax.particle_filter(
            LinearGaussianChain().model(), YS, key=KEY, num_particles=30_001, mesh=MESH
        ),
        FILTERED,
    )
    print("passed")


if __name__ == "__main__":
    main()
