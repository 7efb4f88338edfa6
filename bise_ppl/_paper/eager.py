"""Run `kernel.evaluate` on concrete arrays, in float64.

Repeated θ_i are merged to save work, and functions that JAX cannot trace are replaced by tables of values.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._paper.inputs import PyTree, Samples
from bise_ppl._paper.kernel import Balance, Estimate, evaluate
from bise_ppl._paper.policy import Policy
from bise_ppl.core.estimators import Array

Family = Callable[..., Distribution]


def evaluate_in_float64(
    family: Family,
    method: str,
    balance: Balance | None,
    targets: PyTree,
    samples: Samples,
    baseline: Array,
    payment_bound: Array | None,
) -> tuple[Estimate, Array, Array]:
    """The results of `kernel.evaluate`, computed in float64 and returned as NumPy arrays."""
    targets, samples = _cast((targets, _merge_sources(samples)), np.float64)
    theta = _row(targets, 0)
    state = [] if samples.states is None else [_row(samples.states, (0, 0))]
    if _traces(family, theta, *state):
        family = _in_safe_precision(family, theta, *state)
    elif state:
        # `family` is called on concrete values, so that an error which has nothing to do with tracing reaches
        # the caller unchanged.
        family(theta, *state)
        raise BiseError("With `states`, JAX must be able to trace `family`. Use `jax.numpy` and `jnp.where`.")
    else:
        family, balance, targets, samples = _tabulate_family(family, balance, targets, samples)
    if balance is not None and not _traces(balance, _row(targets, 0), _row(samples.thetas, 0)):
        family, balance, targets, samples = _tabulate_balance(family, balance, targets, samples)
    policy = Policy.of(family, samples)
    arrays = (targets, samples, *_cast((baseline, payment_bound), np.float64))
    results = compiled.call(partial(evaluate, policy, method, balance), *arrays, x64=True)
    return jax.tree.map(np.array, results)


def _row(tree: PyTree, index: int | slice | tuple[int, int] | np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _rows(tree: PyTree) -> list[PyTree]:
    return [_row(tree, i) for i in range(len(jax.tree.leaves(tree)[0]))]


def _cast(tree: PyTree, dtype: type[np.floating]) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def _merge_sources(samples: Samples) -> Samples:
    """Keep each distinct θ_i once, if that at least halves the work on κ and on the mixture."""
    count = len(samples.actions)
    columns = [
        np.ascontiguousarray(x).reshape(count, -1).view(np.uint8) for x in jax.tree.leaves(samples.thetas)
    ]
    rows = np.concatenate(columns, axis=1)
    keys = rows.view(np.uint64 if rows.shape[1] == 8 else f"V{rows.shape[1]}").ravel()
    _, first, source = np.unique(keys, return_index=True, return_inverse=True)
    if 2 * len(first) > count:
        return samples
    return samples._replace(thetas=_row(samples.thetas, first), source=source)


def _traces(function: Callable[..., object], *arguments: PyTree) -> bool:
    try:
        jax.eval_shape(lambda *traced: function(*traced) is None, *arguments)
    except (TypeError, IndexError):  # JAX's tracing errors, and those of code that is handed a tracer.
        return False
    return True


def _in_safe_precision(family: Family, *example: PyTree) -> Family:
    """`family`, or a version that runs in float32 if float64 would break it or change its parameters.

    That happens if it makes a seeded random draw, or has a loop that carries a float32 value.
    """
    if jax.config.jax_enable_x64:
        return family

    def in_float32(*arguments: PyTree) -> Distribution:
        narrow = jax.tree.map(lambda x: x.astype(np.int32) if x.dtype == np.int64 else x, arguments)
        narrow = _cast(narrow, np.float32)
        with enable_x64(False):
            return family(*narrow)

    def parameters(function: Family) -> list[Array]:
        # The call goes through vmap because NumPyro does not raise on an invalid parameter there, which
        # leaves the kernel to report it.
        batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], example)
        return jax.vmap(lambda *arguments: jax.tree.leaves(function(*arguments)))(*batch)

    try:
        as_given = parameters(family)
    except TypeError:
        # The distribution holds something other than arrays, so its parameters cannot be compared.
        return family
    try:
        with enable_x64(True):
            in_float64 = parameters(family)
    except TypeError:
        return in_float32
    agree = all(
        np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        for a, b in zip(in_float64, as_given, strict=True)
    )
    return family if agree else in_float32


def _tabulate_family(
    family: Family, balance: Balance | None, targets: PyTree, samples: Samples
) -> tuple[Family, Balance | None, PyTree, Samples]:
    """Replace a `family` that JAX cannot trace by a table of its distribution's parameters at each θ.

    Each θ in the returned targets and samples is a pair `(θ, parameters)`, which the returned functions take.
    """
    rows = _rows(targets)
    flattened = [jax.tree.flatten(family(theta)) for theta in rows + _rows(samples.thetas)]
    leaves, structures = zip(*flattened, strict=True)
    forms = {(str(structure), *map(np.shape, parameters)) for parameters, structure in flattened}
    if len(forms) > 1:
        raise BiseError("`family` must return the same kind and shape of distribution for every θ.")
    table = _cast([np.stack(column) for column in zip(*leaves, strict=True)], np.float64)
    return (
        lambda theta: structures[0].unflatten(theta[1]),
        None if balance is None else lambda theta, theta_i: balance(theta[0], theta_i[0]),
        (targets, _row(table, slice(len(rows)))),
        samples._replace(thetas=(samples.thetas, _row(table, slice(len(rows), None)))),
    )


def _tabulate_balance(
    family: Family, balance: Balance, targets: PyTree, samples: Samples
) -> tuple[Family, Balance, PyTree, Samples]:
    """Replace a `balance` that JAX cannot trace by a table of its values at each target and θ_i.

    Each target becomes `(θ, its values)`, and each θ_i becomes `(θ_i, its index)`. The returned functions
    take these pairs.
    """
    sources = _rows(samples.thetas)
    table = np.array([[balance(theta, theta_i) for theta_i in sources] for theta in _rows(targets)], float)
    return (
        lambda theta, *state: family(theta[0], *state),
        lambda theta, theta_i: theta[1][theta_i[1]],
        (targets, table),
        samples._replace(thetas=(samples.thetas, np.arange(len(sources)))),
    )
