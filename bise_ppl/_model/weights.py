"""The weights on a site's elements: those of `row_weights`, and powers such as `{"b[1]": 0.5}`."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError, RequestError, unknown_name
from bise_ppl._model import elements, messages, settings, supports, terms
from bise_ppl._model.execute import Spec
from bise_ppl._model.messages import Message
from bise_ppl._types import Array, Shape


def _as_array(name: str, given: ArrayLike) -> np.ndarray:
    try:
        weights = np.ma.filled(np.ma.asarray(settings.unlabelled(given), float), np.nan)
    except (TypeError, ValueError):
        shown = settings.show(given)
        raise BiseError(f"the row_weights of {name!r} must be an array of numbers, not {shown}") from None
    bad = np.sum(~((weights >= 0) & (weights < np.inf)))
    if bad:
        raise BiseError(
            f"the row_weights of {name!r} must be 0 or more, and {bad} are negative, NaN or infinite"
        )
    return weights


def of_rows(name: str, shape: Shape, bundled: int, given: ArrayLike, hint: str = "") -> np.ndarray:
    """Weights for a site's rows, or for its elements, as an array that broadcasts against the elements.

    The elements have `shape`, and their last `bundled` axes lie within a row.
    """
    weights, rows = _as_array(name, given), shape[: len(shape) - bundled]
    if elements.broadcasts(weights.shape, rows):
        return weights.reshape(weights.shape + (1,) * bundled)
    if weights.ndim == len(shape) and elements.broadcasts(weights.shape, shape):
        return weights
    needed = f"{rows}, or {shape} for its elements" if bundled else f"{rows}"
    raise BiseError(
        f"the row_weights of {name!r} have shape {weights.shape}, but its rows need {needed}{hint}"
    )


def of_traced_rows(name: str, site: Message, given: ArrayLike) -> np.ndarray:
    """`of_rows` for a site of a trace, from which it takes the shapes."""
    hint, fn = "", supports.by_element(site["fn"])
    if fn.event_shape not in ((), (0,)):
        hint = f". {type(fn).__name__} draws {fn.event_shape} values jointly, and those make one row"
    return of_rows(name, terms.element_shape(site), terms.bundled(site), given, hint)


def check_independent(name: str, shape: tuple[int, ...], value_shape: tuple[int, ...]) -> None:
    """Refuse the element `name` if it is drawn jointly with other values.

    `shape` is that of the site's independent elements, and `value_shape` that of its value.
    """
    if len(shape) < name.rpartition("[")[2].count(",") + 1 <= len(value_shape):
        raise BiseError(
            f"{name!r} has no density of its own, since its distribution draws several values jointly. "
            f"Name all of {elements.whole(name)!r}"
        )


def _of_power(name: str, site: Message, power: float) -> np.ndarray:
    check_independent(name, terms.element_shape(site), jnp.shape(site["value"]))
    return np.where(messages.element_mask(site, name, terms.element_shape(site)), power, 1.0)


def of_site(name: str, site: Message, spec: Spec) -> Array | None:
    """The weight on each element's log density, or None if the site has no weights.

    It is the product of the row weights, the powers on single elements, and a 0 at each fixed element. It
    enters the graph as one constant, so other weights of the same shape reuse the compiled code.
    """
    factors = [of_traced_rows(name, site, spec.row_weights[name])] if name in spec.row_weights else []
    factors += [_of_power(key, site, power) for key, power in elements.of(name, spec.powers).items()]
    factors += [~chosen for chosen, _ in site.get(messages.FIXED, ())]
    return jnp.asarray(np.prod(np.broadcast_arrays(*factors), axis=0), float) if factors else None


def check_names(spec: Spec, kinds: Mapping[str, str]) -> None:
    """Refuse weights and powers that name no suitable site.

    `kinds` gives the kind of each site that has a density.
    """
    likelihood = [name for name, kind in kinds.items() if kind in ("observed", "factor")]
    for name in spec.row_weights:
        if name in kinds and name not in likelihood:
            raise RequestError(f"The site {name!r} is not observed, so it has no rows to weigh. Use powers=.")
        if name not in likelihood:
            raise unknown_name("observed site", name, likelihood)
    for name in spec.powers:
        if name not in kinds and elements.whole(name) not in (name, *kinds):
            raise unknown_name("site", elements.whole(name), kinds)
