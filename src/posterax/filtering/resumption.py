"""Separating an online filter's state from its model for storage, and joining them again."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from posterax.filtering.particles import FilterState, build_config, get_replicate_count
from posterax.filtering.replicate import FilterConfig
from posterax.model.state_space import StateSpaceModel
from posterax.runtime import sharding
from posterax.utils.pytree import PyTree, as_pytree_function, flatten_with_names, unflatten_like


def detach_model(state: FilterState) -> FilterState:
    """Return `state` with no model, `f` or mesh, and with the particles on the first axis.

    The particle axis of a running filter depends on the platform.
    """
    config = state.config
    if config is None or config.model is None:
        return state
    state = _move_particle_axis(state, config.particle_axis, 0)
    return state._replace(config=config._replace(model=None, f=None), mesh=None)  # type: ignore[arg-type]


def resume(
    state: FilterState,
    model: StateSpaceModel,
    *,
    f: Callable[[PyTree], PyTree] | None = None,
    mesh: Mesh | None = None,
) -> FilterState:
    """Attach the model to a filter state from `posterax.load`, because a file holds no code.

    Args:
        state: a loaded `FilterState`.
        model: the model of the saved filter. Only the shapes and dtypes of its state are checked.
        f: as for `init`.
        mesh: None, or a mesh of the size that the saved filter used.

    Returns:
        The `FilterState` for `step` and `forecast`, which continue as if it had not been saved.

    Examples:
        >>> import posterax as pax
        >>> pax.save("filter.npz", state)  # doctest: +SKIP
        >>> state = resume(pax.load("filter.npz"), model)  # doctest: +SKIP
    """
    if not isinstance(state, FilterState) or state.config is None:
        raise TypeError(f"state must be a FilterState, got {type(state).__name__}")
    threshold, mesh = state.config.resample_below, sharding.validate_mesh(mesh)
    state, config = detach_model(state), build_config(model, f, threshold)
    if mesh is not None and get_replicate_count(mesh) != len(state.replicates):
        raise ValueError(
            f"mesh has {mesh.size} devices, but state has {len(state.replicates)} replicates"
        )
    draw = config.model.problem.prior.get_abstract_draw()
    expected, actual = _describe_leaves(draw, 0), _describe_leaves(state.replicates[0].states, 1)
    if actual != expected:
        raise ValueError(f"the saved particles are {actual}, but the state of model is {expected}")
    replicates = tuple(  # `draw` has the classes of the user's namedtuples
        replicate._replace(states=unflatten_like(draw, jax.tree.leaves(replicate.states)))
        for replicate in state.replicates
    )
    f = None if f is None else as_pytree_function("f", f)
    state = state._replace(
        replicates=replicates, config=FilterConfig(model, f, threshold), mesh=mesh
    )
    return _move_particle_axis(state, 0, config.particle_axis)


def _describe_leaves(tree: PyTree, batch_ndim: int) -> dict[str, str]:
    return {
        name: f"{leaf.dtype}{list(leaf.shape[batch_ndim:])}"
        for name, leaf in flatten_with_names(tree)
    }


def _move_particle_axis(state: FilterState, source: int, destination: int) -> FilterState:
    move_axis = partial(jnp.moveaxis, source=source, destination=destination)
    replicates = tuple(
        replicate._replace(states=jax.tree.map(move_axis, replicate.states))
        for replicate in state.replicates
    )
    return state._replace(replicates=replicates)
