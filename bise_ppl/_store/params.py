"""The values of `param` sites. A neural network's params may be a pytree of its library's own classes.

A file holds only the leaves of such a tree. On loading, its structure is taken from the model or guide that
declares the param.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax

from bise_ppl._errors import BiseError
from bise_ppl._model import execute
from bise_ppl._model.execute import Spec
from bise_ppl._store.values import Stored, is_storable


def _leaves(tree: object) -> dict[str, object]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def describe(params: Mapping[str, object]) -> Stored:
    """The params in two groups: those that a file can hold whole, and the others as leaves keyed by path."""
    plain = {name: value for name, value in params.items() if is_storable(value)}
    return {
        "params": plain,
        "param_leaves": {name: _leaves(value) for name, value in params.items() if name not in plain},
    }


def restore(stored: Stored, spec: Spec) -> dict[str, object]:
    """Rebuild the params that `describe` stored, in the tree structures that `spec` declares."""
    params = dict(stored["params"])
    if not stored.get("param_leaves"):
        return params
    declared = execute.execute(replace(spec, params={}), execute.any_value)
    for name, leaves in stored["param_leaves"].items():
        if name not in declared:
            continue
        paths = list(_leaves(declared[name]["value"]))
        if set(paths) != set(leaves):
            raise BiseError(f"The param {name!r} has other parts than it had.")
        structure = jax.tree.structure(declared[name]["value"])
        params[name] = jax.tree.unflatten(structure, [leaves[path] for path in paths])
    return params
