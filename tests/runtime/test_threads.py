"""The thread pool: interruption, error propagation and absence of deadlock."""

import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posterax as pax
from posterax.runtime import threads

# A deadlock in native code ignores signals, so a thread ends the process.
WITH_TIMEOUT = pytest.mark.timeout(180, method="thread")
LONG_RUN_SCRIPT = """
import signal, sys, jax, posterax as pax
sys.stderr.isatty = lambda: True  # a pipe gets no progress bar
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell turns it off
problem = pax.Problem(pax.priors.Gaussian(0, 1), lambda x: x, pax.noise.Gaussian(1))
pax.importance(problem, 1.0, key=jax.random.key(0), num_draws=1e14)
"""


@WITH_TIMEOUT
def test_long_run_shows_progress_and_stops_on_sigint():
    with subprocess.Popen(
        [sys.executable, "-c", LONG_RUN_SCRIPT], stderr=subprocess.PIPE
    ) as process:
        try:
            output = b""
            while b"draws/s" not in output:
                output += process.stderr.read1()
                assert process.poll() is None, output
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@WITH_TIMEOUT
def test_error_cancels_pending_tasks():
    started = []

    def divide(n):
        started.append(n)
        time.sleep(0.001 / n)

    with pytest.raises(ZeroDivisionError):
        threads.run_in_parallel(divide, range(1000))
    assert len(started) < 1000


@WITH_TIMEOUT
def test_batches_of_factorizations_do_not_deadlock():
    def forward(x):
        return jnp.linalg.solve(jnp.diag(jnp.exp(x)) + 1, jnp.ones(40))

    problem = pax.Problem(pax.priors.Gaussian(np.zeros(40), 1), forward, pax.noise.Gaussian(1))
    post = pax.importance(problem, np.full(40, np.nan), key=jax.random.key(0), num_draws=50_000)
    assert np.all(abs(post.mean) < 4.5 * post.mcse)
