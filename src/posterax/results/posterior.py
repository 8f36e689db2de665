"""`Posterior`, the result of every inference method, with its construction and validation."""

import html
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.status import (
    EXPLANATIONS,
    ImpreciseQuantity,
    InferenceError,
    Status,
    UnreliableWarning,
    describe_rounding,
    get_nan_mask,
)
from posterax.stats.accumulator import Estimates
from posterax.stats.output_tails import widen_event_errors
from posterax.utils import validation
from posterax.utils.pytree import (
    FrozenPyTree,
    PyTree,
    flatten_with_names,
    format_entry_name,
    is_traced,
    unravel_tree,
)

_MAX_REPR_ROWS = 10  # for each leaf, in `repr`
_MIN_TAIL_DRAWS = 0.5  # expected beyond a quantile: with fewer it is just the most extreme draw
_FALSE_ALARM_RATE = 1e-3  # the probability that a correct model has any poor fit in a batch


@dataclass(eq=False, repr=False)
class Posterior(FrozenPyTree):
    """Posterior estimates with their Monte Carlo errors. They are NaN unless `reliable`.

    Attributes:
        mean, std: the posterior mean and standard deviation of each output, from all the draws.
        mcse: the standard error of `mean`. It is infinite where an output's tail is too heavy.
        log_evidence, log_evidence_se: log p(y) with respect to Lebesgue measure, and its error.
        ess: the effective sample size.
        pareto_k: the shape of the weights' upper tail.
        status: a `Status`, as an integer array.
        draws: the kept draws. Quantiles, intervals, probabilities and samples come from these.
        method: the name of the inference method.
        p_value: for `weigh` and `solve_batch`, the goodness of fit of each row: the probability
            that the noise gives a larger misfit. It is NaN where undefined. Otherwise None.
    """

    static = ("method",)
    # Set with `_replace` on a finished result. They are not fields, because checkpoints store
    # the fields by position.
    p_value: ClassVar[Array | None] = None
    transform_marker: ClassVar[tuple[()] | None] = None  # leafless, so static under `jit`

    mean: PyTree
    std: PyTree
    mcse: PyTree
    log_evidence: Array
    log_evidence_se: Array
    ess: Array
    pareto_k: Array
    status: Array
    imprecise_quantity: Array
    draws: Ensemble | None
    draw_count: CompensatedSum
    nan_count: CompensatedSum
    method: str

    @property
    def reliable(self) -> Array:
        """Whether `status` is `Status.OK`."""
        return self.status == Status.OK.value

    @property
    def poor_fit(self) -> Array:
        """Whether `p_value` is below 0.001 / rows: the model does not explain those rows."""
        if self.p_value is None:
            raise AttributeError("only the results of weigh and solve_batch have poor_fit")
        return self.p_value < self._get_p_value_threshold()

    @property
    def is_transformed(self) -> bool:
        """Whether this is the posterior of an `f(x)`, and not of x."""
        return self.transform_marker is not None

    @property
    def num_draws(self) -> Any:
        """The number of draws that were weighted."""
        return self.draw_count.to_integer()

    @property
    def num_nan(self) -> Any:
        """The number of draws with a NaN likelihood."""
        return self.nan_count.to_integer()

    def check(self) -> Self:
        """Validate `status`. Emit one `UnreliableWarning` about failed rows and poor fits.

        Returns:
            This posterior.

        Raises:
            InferenceError: if a single run failed.
            TypeError: inside `jit` or `vmap`.
        """
        if is_traced(self.status):
            raise TypeError("check() needs concrete values: call it outside jit and vmap")
        return self._report_failures(self._describe_poor_fits())

    def expectation(self, f: Callable[[PyTree], PyTree]) -> PyTree:
        """See `Ensemble.expectation`."""
        return self._required_draws.expectation(f)

    def probability(self, event: Callable[[PyTree], PyTree]) -> PyTree:
        """See `Ensemble.probability`."""
        return self._required_draws.probability(event)

    def quantile(self, q: ArrayLike | Sequence[float]) -> PyTree:
        """See `Ensemble.quantile`. Raises `ValueError` if the kept draws cannot resolve `q`."""
        q = validation.as_probability("q", q)
        return _scale_leaves(
            self._required_draws.quantile(q), self._check_tail(jnp.minimum(q, 1 - q))
        )

    def interval(self, p: ArrayLike = 0.95, shortest: bool = False) -> tuple[PyTree, PyTree]:
        """See `Ensemble.interval`, and `quantile`."""
        p = validation.as_probability("p", p)
        return _scale_leaves(
            self._required_draws.interval(p, shortest), self._check_tail((1 - p) / 2)
        )

    def sample(self, key: Array, n: int) -> PyTree:
        """See `Ensemble.sample`."""
        return self._required_draws.sample(key, n)

    def part(self, name: Hashable) -> Self:
        """Select one entry, where the output is a dict or a tuple.

        Args:
            name: the key or index of the entry.

        Returns:
            The posterior of that entry.
        """
        draws = self.draws and Ensemble.create_unchecked(
            self.draws.values[name], self.draws.log_weights
        )
        return self._replace(
            mean=self.mean[name], std=self.std[name], mcse=self.mcse[name], draws=draws
        )

    def row(self, index: Any) -> Self:
        """Select from a batch of posteriors, from `weigh` or from `jax.vmap`.

        Args:
            index: an index into the first batch axis.

        Returns:
            The posterior at `index`.
        """
        if not self.status.ndim:
            raise ValueError("row needs a batch, but this is a single posterior")
        if not is_traced(index):
            np.empty(len(self.status), bool)[index]  # JAX would clamp an index that is out of range
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, Array | np.ndarray):
            return f"Posterior by {self.method} (abstract)"
        header = [*self._format_headline(), *self._format_fit()]
        return "\n".join([*header, *self._format_table(), *self._describe_heavy_tails()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    @property
    def _required_draws(self) -> Ensemble:
        if self.draws is None:
            raise ValueError("no draws were kept: run again with keep set to a positive number")
        return self.draws

    def _report_failures(self, notes: Sequence[str] = ()) -> Self:
        """Raise for a failed single run. Otherwise warn once of any failed rows and `notes`."""
        status, messages = np.asarray(self.status), list(notes)
        if status.any() and status.ndim == 0:
            message = " ".join([self.explain_failure(), *notes])
            raise InferenceError(message, Status(int(status)), self)
        if status.any():
            first_row = tuple(int(i) for i in np.argwhere(status)[0])
            counts = Counter(Status(code).name for code in status[status != 0].tolist())
            messages.insert(
                0,
                f"{counts.total()} of {status.size} rows failed and are NaN {dict(counts)}. "
                f"In row {', '.join(map(str, first_row))}, {self.explain_failure(first_row)}",
            )
        if messages:
            warnings.warn("\n".join(messages), UnreliableWarning, stacklevel=3)
        return self

    def _get_p_value_threshold(self) -> float:
        """Bonferroni's correction holds the false alarm rate over the whole batch."""
        return _FALSE_ALARM_RATE / max(self.status.size, 1)

    def _describe_poor_fits(self) -> list[str]:
        if self.p_value is None or is_traced(self.p_value):
            return []
        p_values, threshold = np.asarray(self.p_value), self._get_p_value_threshold()
        rows = np.argwhere(p_values < threshold)
        if not len(rows):
            return []
        subject = "the data"
        if p_values.ndim:
            first_row = ", ".join(map(str, rows[0]))
            subject = f"{len(rows):,} of {p_values.size:,} rows, first row {first_row}"
        return [
            f"The model does not explain {subject} (p_value < {threshold:.2g}; see poor_fit). "
            "Replace any fill values in the data with NaN, and check the units, the noise scale, "
            "and that the prior or the table covers these data."
        ]

    def _format_fit(self) -> list[str]:
        if self.p_value is None:
            return []
        if np.isnan(p_values := np.asarray(self.p_value)).all():
            return ["goodness of fit: not tested"]
        count = np.sum(p_values < self._get_p_value_threshold())
        if not p_values.ndim:
            note = ", POOR FIT" if count else ""
            return [f"goodness of fit: p = {float(p_values):.2g}{note}"]
        return [
            f"goodness of fit: {count:,} of {np.sum(~np.isnan(p_values)):,} rows fit poorly, "
            f"smallest p = {np.nanmin(p_values):.2g}, median {np.nanmedian(p_values):.2g}"
        ]

    def _check_tail(self, tail: Array) -> Array | None:
        """Return a NaN mask where the kept draws cannot resolve `tail`, or None if all can."""
        ess = self._required_draws.ess
        if self.ess.shape == ess.shape:
            ess = jnp.minimum(ess, self.ess)
        row_ess = ess.reshape(ess.shape + (1,) * tail.ndim)
        tails = tail.reshape((1,) * ess.ndim + tail.shape)
        is_unresolved = row_ess * tails < _MIN_TAIL_DRAWS
        if not is_traced(is_unresolved):
            is_row_unresolved = np.asarray(is_unresolved).reshape(ess.size, -1).any(axis=1)
            if not is_row_unresolved.any():
                return None
            message = (
                f"a tail probability of {tail.min():.3g} cannot be resolved by the kept draws, "
                f"whose effective sample size is {np.nanmin(ess):,.0f}: raise keep to several "
                "times 1 / probability, and the number of draws too if ess is below that"
            )
            if (is_row_unresolved | np.isnan(np.ravel(ess))).all():
                raise ValueError(message)
            message = (
                f"{is_row_unresolved.sum()} of {is_row_unresolved.size} rows are NaN: {message}"
            )
            warnings.warn(message, UnreliableWarning, stacklevel=3)
        return jnp.where(is_unresolved, jnp.nan, 1.0)

    def explain_failure(self, row: tuple[int, ...] = ()) -> str:
        """Describe the cause of a failure and its remedy.

        Args:
            row: for a batch, the index of a failed row.

        Returns:
            The message that `check` raises.
        """
        fields = {"ess": self.ess, "num_draws": self.num_draws, "num_nan": self.num_nan}
        return EXPLANATIONS[Status(int(self.status[row]))].format(
            **{name: np.asarray(value)[row] for name, value in fields.items()},
            **self._describe_rounding(self.imprecise_quantity[row]),
        )

    def _describe_rounding(self, quantity: Array) -> dict[str, str]:
        def get_name(index: int) -> str:
            for name, leaf in flatten_with_names(self.mean):
                shape = leaf.shape[self.ess.ndim :]
                if index < math.prod(shape):
                    return format_entry_name(name, np.unravel_index(index, shape))
                index -= math.prod(shape)
            return "of another part"

        return describe_rounding(int(quantity), get_name)

    def _describe_heavy_tails(self) -> list[str]:
        names = [
            format_entry_name(name, index)
            for name, mcse in flatten_with_names(self.mcse)
            for index in np.argwhere(np.isinf(np.asarray(mcse)))[: _MAX_REPR_ROWS + 1].tolist()
        ]
        listed = ", ".join(names[:_MAX_REPR_ROWS]) + ", ..." * (len(names) > _MAX_REPR_ROWS)
        text = f"Not estimable: the mean and std of {listed}. The tail is too heavy: use quantiles."
        return [text] if names else []

    def _format_headline(self) -> list[str]:
        title = f"Posterior by {self.method}"
        if self.status.ndim:
            return [f"{title}: {np.sum(self.reliable)} of {self.status.size} rows reliable"]
        return [
            f"{title}: {self._format_summary()}",
            f"log evidence {self.log_evidence:.4f} +- {self.log_evidence_se:.2g}"
            if self.reliable
            else f"UNRELIABLE: {self.explain_failure()}",
        ]

    def _format_summary(self) -> str:
        nan_note = f" ({self.num_nan:,} NaN)" if self.num_nan else ""
        return (
            f"{self.num_draws:,} draws{nan_note}, ESS {self.ess:,.0f}, Pareto k {self.pareto_k:.2f}"
        )

    def _format_table(self) -> list[str]:
        rows, entry_count = [], 0
        columns = flatten_with_names(self.mean), *map(jax.tree.leaves, (self.std, self.mcse))
        for (name, mean), std, mcse in zip(*columns, strict=True):
            entry_count += mean.size
            for index in islice(np.ndindex(mean.shape), _MAX_REPR_ROWS):
                numbers = (np.asarray(column)[index] for column in (mean, std, mcse))
                rows.append(
                    "{:<16}{:>13.6g}{:>11.4g}{:>10.2g}".format(
                        format_entry_name(name, index), *numbers
                    )
                )
        footer = [f"... and {entry_count - len(rows):,} more"] if entry_count > len(rows) else []
        return [f"{'':<16}{'mean':>13}{'std':>11}{'mcse':>10}", *rows, *footer]


def build_posterior[P: Posterior](
    posterior_type: type[P],
    estimates: Estimates,
    status: Array,
    *,
    like: PyTree,
    draws: Ensemble | None,
    draw_count: CompensatedSum,
    nan_count: CompensatedSum,
    method: str,
    pareto_k: Array | float = jnp.nan,
    imprecise_quantity: Array | int = ImpreciseQuantity.SIGNAL,
    step_statuses: Array | None = None,
    **subclass_fields: Any,
) -> P:
    """Assemble the result of any method, with NaN estimates and log-weights where it failed.

    Args:
        posterior_type: the class to build, whose own fields are `subclass_fields`.
        estimates: with the flattened outputs along their last axis.
        status: one status, or one for each row of a batch.
        like: a pytree of outputs with one leading axis, which gives `mean` its structure.
        step_statuses: for a series, the statuses that mask the moments of each step.
    """
    moment_status = status if step_statuses is None else step_statuses
    mask, moment_mask = get_nan_mask(status), get_nan_mask(moment_status)[..., None]
    mcse = widen_event_errors(estimates.mcse, estimates.ess, like, 1)
    mean, std, mcse = (
        unravel_tree(moment * moment_mask, like, 1)
        for moment in (estimates.mean, estimates.std, mcse)
    )
    if draws is not None:
        draws = Ensemble.create_unchecked(draws.values, draws.log_weights * mask[..., None])
    return posterior_type(
        mean=mean,
        std=std,
        mcse=mcse,
        log_evidence=estimates.log_evidence * mask,
        log_evidence_se=estimates.log_evidence_se * mask,
        ess=jax.lax.stop_gradient(estimates.ess),
        pareto_k=jnp.full(status.shape, pareto_k, float),
        status=status,
        imprecise_quantity=jnp.broadcast_to(jnp.int32(imprecise_quantity), moment_status.shape),
        draws=draws,
        draw_count=draw_count,
        nan_count=nan_count,
        method=method,
        **subclass_fields,
    )


def _scale_leaves[T](tree: T, factor: Array | None) -> T:
    """Multiply each leaf by `factor`, which has the leaf's leading axes."""
    if factor is None:
        return tree
    return jax.tree.map(
        lambda leaf: leaf * jnp.expand_dims(factor, range(factor.ndim, leaf.ndim)), tree
    )


def check_if_concrete[P: Posterior](posterior: P, throw: bool) -> P:
    """Call `posterior.check()` if `throw` is set and the status is not traced."""
    return posterior.check() if throw and not is_traced(posterior.status) else posterior


def mark_transformed[P: Posterior](posterior: P, is_transformed: bool) -> P:
    """Record whether a finished `posterior` is of an `f(x)`."""
    return posterior._replace(transform_marker=()) if is_transformed else posterior


def validate_result(
    result: Posterior | Ensemble, check_status: bool = True
) -> Posterior | Ensemble:
    """Check the type of `result`, and the status of a `Posterior` unless that is traced."""
    if not isinstance(result, Posterior | Ensemble):
        raise TypeError(f"expected a Posterior or an Ensemble, got {type(result).__name__}")
    if isinstance(result, Posterior) and check_status and not is_traced(result.status):
        return result._report_failures()
    return result


def get_kept_draws(result: Posterior | Ensemble, check_status: bool = True) -> Ensemble:
    """Validate `result` and return its draws."""
    result = validate_result(result, check_status)
    return result._required_draws if isinstance(result, Posterior) else result
