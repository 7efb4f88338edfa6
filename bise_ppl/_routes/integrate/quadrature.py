"""Integrating out every effect at once, at each draw of the other latent values.

Newton's method finds an effect's conditional mode and curvature, however sharp its likelihood. A lattice of
nodes is laid around that mode, through the quantiles of a Cauchy, so that no tail is missed.

An importance weight is a ratio of two such integrals, and is unbiased however poor the nodes are. In the
numerator the lattice is shifted at random. In the denominator it is shifted to pass through the draw's own
value, which makes the reciprocal of the sum unbiased. Quadrature error therefore only adds noise to the
weights, which the verdict can detect. This holds only if Newton's method does not start from the draw's own
value.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model.density import Draws
from bise_ppl._routes.integrate.coordinates import Coordinates, from_line, to_line
from bise_ppl._routes.integrate.effects import Effects
from bise_ppl._routes.integrate.newton import find_modes, inverse_root, times

# The nodes form a rank-one lattice, with one stride for each latent value of an effect. The lattice
# integrates a normal density to about 0.3%. The cost grows in proportion to the number of nodes, and this
# error is already far below the noise of the weights.
NODES, _STRIDES = 13, np.array([1, 5, 2, 3, 4, 6])
# The Cauchy's scale, in sds of the normal that has the mode's curvature. It is a little over 1, so that the
# nodes cover a skewed effect too. Any value gives unbiased weights.
_WIDTH = 1.3
# The names of the graph's inputs other than the latent sites. They start with a null character so that they
# cannot clash with a site's name.
_POWERS, _DIVIDES, _WINDOW, _OWN, _SHIFT, _PICK = (
    f"\0{name}" for name in ("powers", "divides", "window", "own", "shift", "pick")
)
_FIRST_ROW = np.zeros(1, int)


class Integrals(NamedTuple):
    """Arrays with the draws along a first axis.

    Attributes
    ----------
    log_integral
        The log of each effect's integral.
    picked
        For each effect, the values of one node, picked in proportion to its share of the integral.
    log_mean
        For each row that was asked for, the log of its likelihood averaged over its effect's integrand.
    """

    log_integral: np.ndarray
    picked: np.ndarray
    log_mean: np.ndarray


_KEYS = [(name, "") for name in Integrals._fields]


def _elements_of_rows(row_of: np.ndarray) -> np.ndarray:
    """Invert `row_of`, the row of each element or -1, into a table of each row's elements, padded with -1."""
    elements = np.flatnonzero(row_of >= 0)
    elements = elements[np.argsort(row_of[elements], kind="stable")]
    sizes = np.bincount(row_of[elements])
    members = np.full((len(sizes), sizes.max()), -1)
    members[np.arange(sizes.max()) < sizes[:, None]] = elements
    return members


class Quadrature:
    """Integrates `exp(Σ powers · elements)` over each of the `effects`, at each of the `draws`.

    `row_of` gives each element's row, or -1. A call with `divides=True` computes the denominator of a weight.
    Its nodes pass through each draw's own value, so the draws must be distributed as that integrand.
    """

    def __init__(
        self, coordinates: Coordinates, effects: Effects, draws: Draws, memory: float, row_of: np.ndarray
    ) -> None:
        self._coordinates, self._effects, self._draws, self._memory = coordinates, effects, draws, memory
        self._used = effects.values >= 0
        self._bounds = [bound[effects.values] for bound in coordinates.bounds]
        self._own = self._on_line(draws)
        self._start, self._spread = self._own.mean(axis=0), np.maximum(self._own.std(axis=0), 1e-12)
        self._members = _elements_of_rows(row_of)
        # One call finds the means of at most `_width` rows. Each takes 8 bytes for every draw, and together
        # they may use an eighth of the memory budget.
        self._width = int(np.clip(memory / 64 / len(self._own), 1, len(self._members)))
        dtype = np.float64 if coordinates.program.graph.x64 else np.float32
        inputs = {
            _POWERS: jax.ShapeDtypeStruct(effects.of_element.shape, dtype),
            _DIVIDES: jax.ShapeDtypeStruct((), dtype),
            _OWN: jax.ShapeDtypeStruct(effects.values.shape, dtype),
            _SHIFT: jax.ShapeDtypeStruct(effects.values.shape, dtype),
            _PICK: jax.ShapeDtypeStruct(effects.values.shape[:1], dtype),
            _WINDOW: jax.ShapeDtypeStruct((self._width, self._members.shape[1]), np.int32),
        }
        self._graph = coordinates.graph(self._outputs, inputs)

    def _on_line(self, draws: Draws) -> np.ndarray:
        return to_line(self._coordinates.join(draws)[:, self._effects.values], *self._bounds)

    def at(self, draws: Draws) -> "Quadrature":
        """The same integrals at other draws, without tracing again."""
        other = copy.copy(self)
        other._draws, other._own = draws, self._on_line(draws)
        return other

    def __call__(
        self, powers: np.ndarray, seed: Sequence[int], *, divides: bool, rows: np.ndarray = _FIRST_ROW
    ) -> Integrals:
        """The integrals. Their `log_mean` covers as many of `rows`, from the first, as memory allows."""
        rng = np.random.default_rng(seed)
        shift, pick = rng.random(self._own.shape, np.float32), rng.random(self._own.shape[:2], np.float32)
        draws = {**self._draws, _OWN: self._own, _SHIFT: shift, _PICK: pick}
        window = self._members[np.resize(rows, self._width)]
        settings = {_POWERS: powers[None], _DIVIDES: np.array([float(divides)]), _WINDOW: window[None]}
        outputs = evaluate(self._graph, _KEYS, draws, self._memory, settings)
        log_integral, picked, log_mean = (outputs[key][0] for key in _KEYS)
        return Integrals(log_integral, picked, log_mean[:, : len(rows)])

    def _at(self, inputs: Mapping[str, jax.Array], points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each effect's log density at unconstrained `points`, and all the log density's elements there."""
        coordinates, effects, used = self._coordinates, self._effects, self._used
        values, log_jacobian = from_line(points, *self._bounds)
        held = jnp.concatenate([jnp.ravel(inputs[name]) for name in coordinates.shapes])
        # The new values are put in place by a gather, which is much faster than a scatter. A latent value
        # that belongs to no effect keeps its current value, which is gathered from `held`.
        source = np.arange(len(held)) + used.size
        source[effects.values[used]] = np.flatnonzero(used)
        terms = coordinates.elements({**inputs, **coordinates.split(jnp.append(values, held)[source])})
        elements = jnp.concatenate([_overflow_as_impossible(term) for term in terms])
        parts = jnp.where(inputs[_POWERS] != 0, inputs[_POWERS] * elements, 0.0)
        level = jax.ops.segment_sum(parts, effects.of_element, len(used))
        return level + jnp.sum(jnp.where(used, log_jacobian, 0.0), axis=1), elements

    def _outputs(self, inputs: dict[str, jax.Array]) -> Outputs:
        """The `Integrals` at one draw."""
        used, through_own, window = self._used, inputs[_DIVIDES] > 0, inputs[_WINDOW]
        mode = find_modes(
            lambda points: self._at(inputs, points)[0], jnp.asarray(self._start), self._spread, used
        )
        root = inverse_root(mode.precision)
        # The nodes are evenly spaced in an angle. The tangent of a uniform angle is a standard Cauchy
        # variate, so the nodes fall at evenly spaced quantiles of a Cauchy.
        own = times(root, times(mode.precision, jnp.where(used, inputs[_OWN] - mode.point, 0.0))) / _WIDTH
        first_angle = jnp.where(through_own, jnp.arctan(own), jnp.pi * inputs[_SHIFT])
        log_volume = jnp.log(jnp.pi * _WIDTH * jnp.diagonal(root, axis1=1, axis2=2))
        strides = _STRIDES[None, : used.shape[1]]

        def node(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            standard = jnp.tan(first_angle + jnp.pi / NODES * (number * strides % NODES))
            standard = jnp.where(through_own & (number == 0), own, standard)
            standard = jnp.where(used, standard, 0.0)
            points = mode.point + _WIDTH * times(root.mT, standard)
            level, elements = self._at(inputs, points)
            log_spacing = jnp.where(used, log_volume + jnp.log1p(standard**2), 0.0).sum(axis=1)
            return level + log_spacing, jnp.where(window >= 0, elements[window], 0.0).sum(axis=1), points

        log_parts, of_rows, points = jax.lax.map(node, jnp.arange(NODES))
        log_total = logsumexp(log_parts, axis=0)
        log_shares = log_parts - log_total[None]
        # Rounding may leave the sum of the shares just under 1. The uniform number is shrunk slightly, so
        # that some node is always picked.
        reached = jnp.cumsum(jnp.exp(log_shares), axis=0) > inputs[_PICK][None] * (1 - 1e-5)
        picked = points[jnp.argmax(reached, axis=0), np.arange(len(used))]
        effect_of_row = jnp.where(window >= 0, jnp.asarray(self._effects.of_element)[window], -1).max(axis=1)
        integrals = (
            log_total - np.log(NODES),
            from_line(picked, *self._bounds)[0],
            logsumexp(log_shares[:, effect_of_row] + of_rows, axis=0),
        )
        return dict(zip(_KEYS, integrals, strict=True))


def _overflow_as_impossible(term: jax.Array) -> jax.Array:
    """A term's elements, with any that overflowed at a far node set to -inf.

    A term that is NaN throughout stays NaN. One parameter out of range can do that to a whole site, and -inf
    would wrongly rule out the site's other effects.
    """
    is_spoilt = jnp.isnan(term).all() & (term.size > 1)
    return jnp.where(jnp.isfinite(term) | is_spoilt, term, -jnp.inf)
