"""Tests of the analysis that separates hyperparameters from linear unknowns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from posterax.tracing.linearity import find_nonlinear_entries, fix_entries


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda z: (2 * z[1:] + z[0], None), []),
        (lambda z: (jnp.exp(z[0]) * z[1:], None), [0]),
        (lambda z: (z[:-1] * z[-1], None), [5]),
        (lambda z: (z[1:] / (3 * z)[0], None), [0]),
        (lambda z: (z[2:], z[1]), [1]),
        (lambda z: (jnp.where(z[3] > 0, z[:2], z[4:]), None), [3]),
        (lambda z: (jax.lax.cond(z[0] > 0, jnp.negative, jnp.sin, z[4:]), None), [0, 4, 5]),
        (lambda z: (jnp.tanh(jnp.cumsum(z)[:1]), None), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_find_nonlinear_entries(function, expected):
    assert find_nonlinear_entries(function, jnp.zeros(6)).tolist() == expected


def test_fixed_entries_keep_their_derivative_through_the_reference():
    def sum_jacobian(reference):
        function = fix_entries(lambda z: jnp.exp(z[0]) * z[1:], reference, np.array([0]))
        return jax.jacfwd(function)(reference).sum()

    value, gradient = jax.jit(jax.value_and_grad(sum_jacobian))(jnp.array([0.5, 2.0, 3.0]))
    assert_allclose([value, *gradient], [2 * np.exp(0.5), 2 * np.exp(0.5), 0, 0], rtol=1e-6)
