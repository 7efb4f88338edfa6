"""The arguments of `estimate`, as arrays of known shapes. Only shapes are read, so they may be traced."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl.core.estimators import Array

# A pytree holds arrays in any nesting of tuples, lists and dicts. No type checker can follow that nesting, so
# the type is `Any`.
PyTree = Any


class Samples(NamedTuple):
    """Each sample's θ_i, its action and the payment that it earned, with the samples on the first axis."""

    thetas: PyTree
    actions: Array
    payments: Array
    states: PyTree | None
    # If `source` is given, `thetas` holds each distinct θ_i once, and `source` is each sample's index into
    # `thetas`.
    source: Array | None = None


def read_samples(thetas: PyTree, actions: ArrayLike, payments: ArrayLike, states: PyTree | None) -> Samples:
    """Check that the arguments describe the same samples."""
    actions, payments = as_array(actions, "actions"), as_array(payments, "payments")
    if actions.ndim == 0 or len(actions) == 0:
        raise BiseError(
            f"`actions` has shape {actions.shape}. It needs one or more samples on its first axis."
        )
    count = len(actions)
    thetas = _as_tree(thetas, "thetas", count)
    states = None if states is None else _as_tree(states, "states", count)
    for name, leaf in named_leaves(thetas=thetas, payments=payments, states=states):
        if leaf.shape[:1] != (count,):
            raise BiseError(
                f"`{name}` has shape {leaf.shape}, but there are {count} actions. "
                "Give it one entry for each action, on its first axis."
            )
    if states is not None:
        _check_trajectories(actions, states)
    return Samples(thetas, actions.astype(int) if actions.dtype == bool else actions, payments, states)


def read_targets(theta: PyTree, thetas: PyTree) -> tuple[PyTree, bool]:
    """The targets with a leading axis, and whether the caller gave that axis."""
    structure: PyTree = jax.tree.structure(thetas)
    try:
        theta = structure.unflatten([as_array(leaf, "theta") for leaf in structure.flatten_up_to(theta)])
    except (ValueError, TypeError) as error:
        raise BiseError(
            f"`theta` must be numbers in the structure of `thetas`, {structure}. {error}"
        ) from None
    grids = {}
    for (name, leaf), past in zip(named_leaves(theta=theta), jax.tree.leaves(thetas), strict=True):
        one = past.shape[1:]
        if one not in (leaf.shape, leaf.shape[1:]):
            raise BiseError(
                f"`{name}` has shape {leaf.shape}, but one θ_i has shape {one}. "
                "Give it that shape, or one more leading axis for a grid."
            )
        grids[name] = leaf.shape[: leaf.ndim - len(one)]
    if len(set(grids.values())) > 1:
        raise BiseError(f"The parts of `theta` have different grid axes: {grids}. Broadcast them to one.")
    if (0,) in grids.values():
        raise BiseError("`theta` is an empty grid. Give it at least one value.")
    is_grid = () not in grids.values()
    return (theta if is_grid else jax.tree.map(lambda leaf: leaf[None], theta)), is_grid


def read_constants(
    baseline: ArrayLike, payment_bound: ArrayLike | None, payments: Array
) -> tuple[Array, Array | None]:
    """The baseline and the bound as arrays. Each is one number, or the baseline has one payment's shape."""
    baseline = as_array(baseline, "baseline")
    if baseline.shape not in ((), payments.shape[1:]):
        raise BiseError(
            f"`baseline` has shape {baseline.shape}. Give one number, or the shape of one payment, "
            f"{payments.shape[1:]}."
        )
    if payment_bound is not None:
        payment_bound = as_array(payment_bound, "payment_bound")
        if payment_bound.ndim:
            raise BiseError("`payment_bound` must be one number: the largest norm that a payment can have.")
    return baseline, payment_bound


def named_leaves(**trees: PyTree) -> list[tuple[str, Array]]:
    """Every array, under the name by which the caller knows it, such as `thetas['gain']`."""
    return [
        (name + jax.tree_util.keystr(path), leaf)
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def as_array(value: object, name: str) -> Array:
    """`value` as a NumPy array, so that float64 is kept. A traced value becomes a JAX array instead."""
    if np.ma.is_masked(value):
        raise BiseError(f"`{name}` has masked entries. Leave those samples out of every argument.")
    traced = any(is_traced(leaf) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (ValueError, TypeError):
        raise BiseError(f"`{name}` is ragged. Its entries must all have one shape.") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise BiseError(f"`{name}` must be an array of real numbers, but its type is {array.dtype}.")
    return array


def _as_tree(tree: PyTree, name: str, count: int) -> PyTree:
    """`tree` as a pytree of arrays.

    A list of numbers, or with one entry for each of the `count` samples, is stacked. Other lists stay lists.
    """

    def is_history(node: PyTree) -> bool:
        if is_numbers(node) or (type(node) is tuple and is_numbers(list(node))):
            return True
        return isinstance(node, list) and len(node) == count and len(set(map(jax.tree.structure, node))) == 1

    def convert(node: PyTree) -> PyTree:
        if not is_history(node) or not node:
            return as_array(node, name)
        return jax.tree.map(lambda *column: as_array(column, name), *node, is_leaf=is_numbers)

    def is_numbers(node: PyTree) -> bool:
        return isinstance(node, list) and all(isinstance(x, numbers.Number) for x in jax.tree.leaves(node))

    tree = jax.tree.map(convert, tree, is_leaf=is_history)
    if not jax.tree.leaves(tree):
        raise BiseError(f"`{name}` holds no arrays. Give it one entry for each action.")
    return tree


def _check_trajectories(actions: Array, states: PyTree) -> None:
    for name, leaf in named_leaves(states=states):
        if actions.ndim < 2 or leaf.shape[:2] != actions.shape[:2]:
            raise BiseError(
                f"`{name}` has shape {leaf.shape} and `actions` has shape {actions.shape}, but both must "
                "start with (sample, step). Leave out a final state at which no action was taken, and give "
                "single steps an axis of length 1."
            )
    if len(actions) < 2:
        raise BiseError("With `states`, each trajectory is balanced by the others. Give at least two.")
