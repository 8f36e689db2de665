"""Conversion of results to xarray and ArviZ, and so to NetCDF. Requires the `export` extra."""

import warnings
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.checks.predictive import (
    compute_pointwise_log_likelihood,
    get_unknown_draws,
    simulate_data,
)
from posterax.model.black_box import reraise_simulator_errors
from posterax.model.problem import Data, Problem
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, get_kept_draws
from posterax.results.series import SeriesPosterior
from posterax.results.status import Status
from posterax.utils import validation
from posterax.utils.pytree import PyTree, flatten_with_names, format_entry_name, is_traced

if TYPE_CHECKING:
    from xarray import Dataset

type Dims = Mapping[str, Sequence[str]] | Sequence[str] | None
type _Variable = tuple[str, tuple[Sequence[str], np.ndarray]]  # (name, (dims, data))

_DIAGNOSTIC_FIELDS = (
    *("log_evidence", "log_evidence_se", "ess", "pareto_k", "status", "reliable", "num_draws"),
    *("num_nan", "best_misfit", "p_value", "failed_step"),
)
_MIN_DEFAULT_DRAWS = 1000  # so that resampling a small ensemble still represents its weights
_SIMULATION_STREAM = 2  # the subkeys 0 and 1 resample


def to_xarray(
    posterior: Posterior | Ensemble, *, dims: Dims = None, coords: Mapping[str, Any] | None = None
) -> "Dataset":
    """Convert a result to an `xarray.Dataset` of estimates, diagnostics and weighted draws.

    Args:
        posterior: the result of any inference method, including a failed one, or an ensemble.
        dims: a mapping from each unknown to the names of its axes. For a single unknown, the
            names alone.
        coords: a mapping from dimension names to coordinate labels.

    Returns:
        A dataset in which an unknown `x` has the variables `x_mean`, `x_std` and `x_mcse`, and
        the draws `x` with their `log_weight`. The entries of a dict keep their names. A batch
        has the dimension `row`, and a filter's result the dimension `step`.

    Examples:
        >>> data = to_xarray(Ensemble([[0, 1], [2, 5]]), dims=["depth"], coords={"depth": [10, 20]})
        >>> float(data.x_mean.sel(depth=20))
        3.0
    """
    builder = _DatasetBuilder(posterior, dims, coords)
    variables = builder.label_estimates()
    draws = posterior.draws if isinstance(posterior, Posterior) else posterior
    if draws is not None:
        leading_dims = [*builder.row_dims, "draw"]
        variables += [
            *builder.label_draws(draws.values, leading_dims),
            _make_variable("log_weight", leading_dims, draws.log_weights),
        ]
    return builder.build_dataset(variables)


@reraise_simulator_errors()
def to_arviz(
    posterior: Posterior | Ensemble,
    *,
    problem: Problem | None = None,
    y: Data = None,
    key: Array | None = None,
    num_draws: int | None = None,
    dims: Dims = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """Resample the kept draws to equal weights, and convert them for ArviZ.

    ArviZ ignores weights, so its `ess` and `mcse` describe only the resampled draws. Those of the
    run are in the group `estimates`. The run's ESS and evidence are also in `posterior.attrs`.

    Args:
        posterior: a result with kept draws, or an ensemble. A failed result raises, and the
            failed rows of a batch are NaN.
        problem, y: the problem and the data of one posterior of x. They add the groups
            `observed_data`, `posterior_predictive` and `log_likelihood`, without the missing
            channels. The last holds log p(y_i | y_-i, x), so `arviz.loo` is also valid for
            correlated noise. For joint data it holds all parts in one variable.
        key: a JAX random key for resampling and simulation. By default a fixed key.
        num_draws: the number of resampled draws. By default the number kept, and at least 1000.
        dims, coords: as for `to_xarray`. A mapping `dims` may also name the axes of "y", or of
            the parts of joint data.

    Returns:
        An `arviz.InferenceData`, or from ArviZ 1.0 an `xarray.DataTree`, with one chain.

    Examples:
        >>> to_arviz(Ensemble([0, 10])).posterior["x"].shape
        (1, 1000)
    """
    import arviz
    import xarray

    if (problem is None) != (y is None):
        raise TypeError("problem and y must be given together")
    draws = get_kept_draws(posterior) if problem is None else get_unknown_draws(problem, posterior)
    data = None if problem is None else _ObservedData(problem, y)
    builder = _DatasetBuilder(posterior, dims, coords, {} if data is None else data.parts)
    key = validation.as_key_or_default(key)
    default_count = max(len(draws), _MIN_DEFAULT_DRAWS)
    draw_count = validation.as_optional_count("num_draws", num_draws) or default_count
    estimates = builder.build_dataset(builder.label_estimates())
    values = _resample_draws(draws, key, draw_count)
    sample = builder.build_dataset(builder.label_draws(values, [*builder.row_dims, "draw"]))
    for name in "ess", "log_evidence", "log_evidence_se":
        if name in estimates and not estimates[name].ndim:
            sample.attrs[name] = float(estimates[name])
    groups = {"posterior": sample, "estimates": estimates}
    if data is not None:
        groups |= data.build_groups(builder, values, jax.random.fold_in(key, _SIMULATION_STREAM))
    for name, group in groups.items():
        if "draw" in group.dims:
            group = group.assign_coords(draw=np.arange(draw_count)).expand_dims(chain=[0])
            groups[name] = group.transpose("chain", "draw", ...)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def _resample_draws(draws: Ensemble, key: Array, draw_count: int) -> PyTree:
    """Resample in random order, with duplicates adjacent so that ArviZ's ESS accounts for them."""
    order_key, resample_key = jax.random.split(key)
    order = np.asarray(jax.random.permutation(order_key, len(draws)))
    log_weights = np.asarray(draws.log_weights)[..., order]
    indices = np.broadcast_to(np.arange(len(draws), dtype=np.int32), log_weights.shape)
    index_ensemble = Ensemble.create_unchecked(indices, log_weights)  # type: ignore[arg-type]
    ancestors = np.sort(index_ensemble.sample(resample_key, draw_count))  # negative in failed rows

    def gather_leaf(leaf: Array) -> np.ndarray:
        expanded = ancestors.reshape(ancestors.shape + (1,) * (leaf.ndim - ancestors.ndim))
        values = np.take_along_axis(np.asarray(leaf), order[expanded.clip(0)], ancestors.ndim - 1)
        return np.where(expanded < 0, np.nan, values) if ancestors.min() < 0 else values

    return jax.tree.map(gather_leaf, draws.values)


def _make_variable(name: str, dims: Sequence[str], array: ArrayLike) -> _Variable:
    return name, (dims, np.array(array))


class _ObservedData:
    """Builds ArviZ's groups of data, predictive draws and log-likelihoods."""

    def __init__(self, problem: Problem, y: Data) -> None:
        self.problem, self.y = problem.flatten_with_data(y)
        self.layout = self.problem.find_layout()
        if self.layout is not None:
            validation.check_same_shape("y", self.y.shape, (self.layout.size,), "one data set")
        self.parts = self._split_parts(self.y)

    def build_groups(
        self, builder: "_DatasetBuilder", xs: PyTree, key: Array
    ) -> dict[str, "Dataset"]:
        """Omit, with a warning, a group that the noise cannot provide."""
        groups = {"observed_data": self._label_channels(builder, self.y, [])}
        terms = np.asarray(compute_pointwise_log_likelihood(self.problem, xs, self.y))
        is_observed = ~np.isnan(np.asarray(self.y))
        if np.isnan(terms[:, is_observed]).any():
            message = "the noise cannot marginalize each single channel, or its density is NaN"
            warnings.warn(f"log_likelihood is omitted: {message}", stacklevel=4)
        elif self.layout is None:
            groups["log_likelihood"] = self._label_channels(builder, terms, ["draw"])
        else:  # `arviz.loo` takes one variable
            labels = [
                format_entry_name(name, index)
                for name, part in self.parts.items()
                for index in np.ndindex(part.shape)
            ]
            variable = _make_variable("y", ["draw", "channel"], terms[:, is_observed])
            groups["log_likelihood"] = builder.build_dataset([variable]).assign_coords(
                channel=np.array(labels)[is_observed]
            )
        try:
            ys = simulate_data(self.problem, xs, key)
        except TypeError as error:  # the noise has no sampler
            warnings.warn(f"posterior_predictive is omitted: {error}", stacklevel=4)
            return groups
        return groups | {"posterior_predictive": self._label_channels(builder, ys, ["draw"])}

    def _split_parts(self, flat: ArrayLike) -> dict[str, np.ndarray]:
        flat = np.asarray(flat)
        return {"y": flat} if self.layout is None else self.layout.unravel(flat)

    def _label_channels(
        self, builder: "_DatasetBuilder", flat: ArrayLike, leading_dims: list[str]
    ) -> "Dataset":
        """Drop the missing channels. Where that leaves no grid, a part has one flat axis."""
        variables, coords = [], {}
        for name, array in self._split_parts(flat).items():
            is_observed, dims = ~np.isnan(self.parts[name]), builder.data_dims[name]
            if not is_observed.any():
                continue
            if not is_observed.all() or not dims:
                array, indices = array[..., is_observed], np.flatnonzero(is_observed)
                labels = builder.coords.get(dims[0]) if len(dims) == 1 else None
                dims = [f"{name}_channel"] if len(dims) != 1 or builder.is_shared(dims[0]) else dims
                coords[dims[0]] = indices if labels is None else np.asarray(labels)[indices]
            variables.append(_make_variable(name, [*leading_dims, *dims], array))
        return builder.build_dataset(variables, coords)


class _DatasetBuilder:
    """Names the axes of a result, in the order rows, draws, steps, and the axes of the unknown."""

    def __init__(
        self,
        result: Posterior | Ensemble,
        dims: Dims,
        coords: Mapping[str, Any] | None,
        data: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        if not isinstance(result, Posterior | Ensemble) or is_traced(result):
            raise TypeError(
                f"expected a Posterior or an Ensemble, outside jit and vmap, got {result!r:.60}"
            )
        self.result, self.coords = result, dict(coords or {})
        batch_ndim = (
            result.status.ndim if isinstance(result, Posterior) else result.log_weights.ndim - 1
        )
        self.row_dims = ["row" if i == 0 else f"row_{i}" for i in range(batch_ndim)]
        self.step_dims = ["step"] * isinstance(result, SeriesPosterior)
        if isinstance(result, SeriesPosterior):
            self.coords.setdefault("step", result.steps)
        event_ndims = {
            name: leaf.ndim - batch_ndim - len(self.step_dims)
            for name, leaf in flatten_with_names(result.mean)
        }
        if dims is not None and not isinstance(dims, Mapping):
            dims = dict.fromkeys(event_ndims, dims)
        data_ndims = {name: part.ndim for name, part in (data or {}).items()}
        dims = dims or {}
        data_dims = {
            name: dims[name] for name in data_ndims.keys() & dims.keys() - event_ndims.keys()
        }
        event_dims = {name: axes for name, axes in dims.items() if name not in data_dims}
        self.event_dims = _name_axes("unknowns", event_ndims, event_dims)
        self.data_dims = _name_axes("data", data_ndims, data_dims)
        self.all_dims = {"draw", *self.row_dims, *self.step_dims}.union(
            *self.event_dims.values(), *self.data_dims.values()
        )
        if invalid_keys := self.coords.keys() - self.all_dims:
            raise ValueError(
                f"coords has the keys {invalid_keys}, but the dimensions are "
                f"{sorted(self.all_dims)}"
            )

    def label_estimates(self) -> list[_Variable]:
        """Return the moments, and the diagnostics that the result has."""
        leading_dims = [*self.row_dims, *self.step_dims]
        moments = [
            _make_variable(f"{name}_{field}", [*leading_dims, *self.event_dims[name]], leaf)
            for field in ("mean", "std", "mcse")
            for name, leaf in flatten_with_names(getattr(self.result, field))
        ]
        diagnostics = {name: getattr(self.result, name, None) for name in _DIAGNOSTIC_FIELDS}
        return moments + [
            _make_variable(name, leading_dims[: np.ndim(value)], value)
            for name, value in diagnostics.items()
            if value is not None
        ]

    def label_draws(self, values: PyTree, leading_dims: list[str]) -> list[_Variable]:
        """Return the draws. A smoother's have a step axis, and a filter's are of the last step."""
        outer_dims = [*leading_dims, *self.step_dims]
        return [
            _make_variable(name, outer_dims[: leaf.ndim - len(event_dims)] + event_dims, leaf)
            for name, leaf in flatten_with_names(values)
            for event_dims in [self.event_dims[name]]
        ]

    def is_shared(self, dim: str) -> bool:
        """Return whether several parts of the data have the dimension `dim`."""
        return sum(dim in dims for dims in self.data_dims.values()) > 1

    def build_dataset(
        self, variables: list[_Variable], coords: Mapping[str, Any] | None = None
    ) -> "Dataset":
        """`coords` take precedence over the user's."""
        import xarray

        names = [name for name, _ in variables] + sorted(self.all_dims | {"chain"})
        if duplicates := {name for name in names if names.count(name) > 1}:
            raise ValueError(
                f"the names {duplicates} would be used twice: rename the unknowns with f"
            )
        dataset = xarray.Dataset(dict(variables))
        if "status" in dataset:
            dataset.status.attrs = {
                "flag_values": np.array(list(Status), np.int32),
                "flag_meanings": " ".join(status.name for status in Status),
            }
        dataset.attrs = {
            "method": getattr(self.result, "method", "ensemble"),
            "inference_library": "posterax",
            "inference_library_version": metadata.version("posterax"),
        }
        labels = {**self.coords, **(coords or {})}
        return dataset.assign_coords(
            {name: labels[name] for name in labels if name in dataset.dims}
        )


def _name_axes(
    description: str, ndims: dict[str, int], dims: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """Return the axis names of each array in `ndims`: those in `dims`, or numbered defaults."""
    names = {name: [f"{name}_dim_{i}" for i in range(ndim)] for name, ndim in ndims.items()}
    for name, axis_names in dims.items():
        names[name] = [axis_names] if isinstance(axis_names, str) else list(axis_names)
        if len(names[name]) != ndims.get(name):
            raise ValueError(
                f"dims assigns {name!r} the axes {axis_names}, but the {description} and their "
                f"numbers of axes are {ndims}"
            )
    return names
