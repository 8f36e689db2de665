"""`check_calibration`: simulation-based calibration of a problem, on `solve_batch`."""

import html
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from posterax.checks.ranks import combine_p_values, compute_ranks, compute_uniformity_p_values
from posterax.inference.solve_batch import solve_batch
from posterax.model.problem import Problem
from posterax.results.posterior import get_kept_draws
from posterax.results.status import Status
from posterax.tracing.user_code import compute_output
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, flatten_with_names, format_entry_name

_SIGNIFICANCE_LEVEL = 0.01
_MAX_FAILED_FRACTION = 0.05
_MIN_SIMULATIONS = 20  # with fewer, the test has almost no power
_COVERAGE_LEVEL = 0.9
_MAX_REPR_ROWS = 10


@dataclass(eq=False, repr=False)
class Calibration(FrozenPyTree):
    """The result of `check_calibration`. Print it for a summary, or pass it to `plot.ranks`.

    Attributes:
        ranks: for each output, the posterior probability below its true value, with a leading
            axis of simulations. It is NaN where the simulation failed.
        status: the `Status` of each simulation.
    """

    ranks: PyTree
    status: np.ndarray

    @property
    def num_failed(self) -> int:
        """The number of simulations without a reliable posterior."""
        return int(np.count_nonzero(self.status))

    @property
    def p_values(self) -> PyTree:
        """For each entry of the output, the p-value of a test that its ranks are uniform."""
        return jax.tree.map(compute_uniformity_p_values, self.get_reliable_ranks())

    @property
    def p_value(self) -> float:
        """The smallest of `p_values`, corrected for their number."""
        return combine_p_values(np.concatenate(jax.tree.leaves(self.p_values), axis=None))

    @property
    def passed(self) -> bool:
        """Whether `p_value` is at least 0.01, and at most 5% of the simulations failed."""
        return self.p_value >= _SIGNIFICANCE_LEVEL and not self._has_too_many_failures

    def get_reliable_ranks(self) -> PyTree:
        """Return `ranks` without the failed simulations."""
        is_reliable = np.asarray(self.status) == Status.OK
        return jax.tree.map(lambda leaf: np.asarray(leaf)[is_reliable], self.ranks)

    def __repr__(self) -> str:
        causes = Counter(Status(code).name for code in self.status.tolist() if code)
        outcome, p_value = "passed", self.p_value
        if p_value < _SIGNIFICANCE_LEVEL:
            outcome = "FAILED (the ranks are not uniform)"
        elif self._has_too_many_failures:
            outcome = f"FAILED (more than {_MAX_FAILED_FRACTION:.0%} of the simulations failed)"
        headline = (
            f"Calibration {outcome}: p = {p_value:.2g}, {self.status.size:,} simulations, "
            f"{self.num_failed:,} failed{f' {dict(causes)}' if causes else ''}"
        )
        has_ranks = self.num_failed < self.status.size
        return "\n".join([headline, *self._format_table()]) if has_ranks else headline

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    @property
    def _has_too_many_failures(self) -> bool:
        return self.num_failed > _MAX_FAILED_FRACTION * self.status.size

    def _format_table(self) -> list[str]:
        """List the entries with the smallest p-values."""
        entries = [
            (p_value, format_entry_name(name, index), ranks[:, *index])
            for name, ranks in flatten_with_names(self.get_reliable_ranks())
            for index, p_value in np.ndenumerate(compute_uniformity_p_values(ranks))
        ]
        rows = [
            f"{name:<16}{p_value:>10.2g}{ranks.mean():>11.2f}"
            f"{np.mean(abs(2 * ranks - 1) < _COVERAGE_LEVEL):>14.0%}"
            for p_value, name, ranks in sorted(entries, key=lambda entry: entry[0])[:_MAX_REPR_ROWS]
        ]
        header = f"{'':<16}{'p':>10}{'mean rank':>11}{f'{_COVERAGE_LEVEL:.0%} coverage':>14}"
        footer = [f"... and {len(entries) - len(rows):,} more"] * (len(entries) > len(rows))
        return [header, *rows, *footer]


def check_calibration(
    problem: Problem,
    *,
    key: Array,
    num_simulations: int = 200,
    f: Callable[[PyTree], PyTree] | None = None,
    simulator: Problem | None = None,
    keep: int = 200,
    **options: Any,
) -> Calibration:
    """Check by simulation that the posteriors of `problem` are calibrated.

    It draws pairs (x, y), solves each y with `solve_batch`, and tests that the ranks are uniform:

        rank = P(f(x') < f(x) | y),    x' ~ posterior

    Args:
        problem: the problem to solve.
        key: a JAX random key.
        num_simulations: the number of simulated data sets, at least 20.
        f: a JAX function of x. The ranks are those of its output, by default of x.
        simulator: the problem that generates (x, y), by default `problem`. With a finer model,
            the check also tests the approximations in `problem`.
        keep: the number of draws of each posterior from which a rank is computed.
        **options: passed to `solve_batch`, such as `tol`, `budget`, `drop_nan` or `progress`.

    Returns:
        A `Calibration`. Failed simulations are counted in it, and do not raise or warn.

    Examples:
        >>> import posterax as pax
        >>> problem = Problem(pax.priors.Normal(size=1), [[1]], pax.noise.Gaussian(0.5))
        >>> check_calibration(problem, key=jax.random.key(0)).passed  # doctest: +SKIP
        True
    """
    simulator = problem if simulator is None else simulator
    for name, value in ("problem", problem), ("simulator", simulator):
        if not isinstance(value, Problem):
            raise TypeError(f"{name} must be a posterax.Problem, got {type(value).__name__}")
    count = validation.as_count("num_simulations", num_simulations, _MIN_SIMULATIONS)
    keep = validation.as_count("keep", keep)
    data_key, solve_key, tie_key = jax.random.split(validation.as_key(key), 3)
    xs, ys = jax.vmap(simulator.simulate)(jax.random.split(data_key, count))
    truths = jax.vmap(partial(compute_output, f))(xs)
    _check_simulations(problem, f, truths, ys)
    posterior = solve_batch(problem, ys, key=solve_key, f=f, keep=keep, throw=False, **options)
    draws = get_kept_draws(posterior, check_status=False)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(tie_key)))
    ranks = jax.tree.map(
        lambda values, truth: compute_ranks(values, draws.log_weights, truth, rng),
        draws.values,
        truths,
    )
    return Calibration(ranks, np.asarray(posterior.status))


def _check_simulations(
    problem: Problem, f: Callable[[PyTree], PyTree] | None, truths: PyTree, ys: PyTree
) -> None:
    x_spec = problem.prior.trace_user_code().get_abstract_draw()
    expected = jax.tree.map(np.shape, jax.eval_shape(partial(compute_output, f), x_spec))
    if (actual := jax.tree.map(lambda leaf: leaf.shape[1:], truths)) != expected:
        raise ValueError(
            f"the output has shape {actual} for simulator but {expected} for problem: pass an f "
            "that gives both the same shape"
        )
    # `solve_batch` would read NaN as a missing value, which depends on x and biases the ranks.
    is_nan = [np.isnan(np.asarray(y)).reshape(len(y), -1).any(axis=1) for y in jax.tree.leaves(ys)]
    if nan_count := np.any(is_nan, axis=0).sum():
        raise ValueError(
            f"{nan_count} of {len(is_nan[0])} simulated data sets contain NaN: restrict the prior "
            "to where the forward model is defined"
        )
