"""Each effect's integral at each draw of the other latent values, all effects at once.

Newton's method finds an effect's conditional mode and curvature, however sharp its likelihood. A lattice of
nodes is laid around that mode, through the quantiles of a Cauchy, so that no tail is missed.

A weight divides one such integral by another, and is unbiased however poor the nodes are. In the numerator
the lattice is shifted at random. In the denominator it is shifted to pass through the draw's own value, which
makes the reciprocal of the sum unbiased. So an error of quadrature is noise in the weights, where the verdict
sees it. For that to hold, Newton must not start from the draw's own value.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model.density import Draws
from bise_ppl._routes.integrate.coordinates import Coordinates, from_line, to_line
from bise_ppl._routes.integrate.effects import Effects

# A rank-one lattice, with a stride for each slot of an effect. It integrates a normal to about 0.3%.
NODES, _STRIDES = 13, np.array([1, 5, 2, 3, 4, 6])
# The Cauchy's scale, in sds of the normal that has the mode's curvature.
_WIDTH = 1.3
# Newton stops when every mode is within about a tenth of an sd.
_MOST_STEPS, _NEAR = 20, 0.01
_POWERS, _DIVIDES, _WINDOW, _OWN, _SHIFT, _PICK = (
    f"\0{name}" for name in ("powers", "divides", "window", "own", "shift", "pick")
)
_FIRST = np.zeros(1, int)


class Integrals(NamedTuple):
    """Arrays with the draws along a first axis.

    Attributes
    ----------
    log_integral
        For each effect.
    picked
        For each effect, the values of one node, picked in proportion to its part of the integral.
    log_mean
        For each element of a window, the log of the mean of its exponential under the integrand.
    """

    log_integral: Any
    picked: Any
    log_mean: Any


_KEYS = [(name, "") for name in Integrals._fields]


class _Mode(NamedTuple):
    """Each effect's best point yet, with its log density and derivatives, and the next step's length."""

    point: Any
    level: Any
    gradient: Any
    precision: Any
    length: Any


def _times(matrix: Any, vector: Any) -> Any:
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def _root(precision: Any) -> Any:
    """A triangular `R` with `R precision Rᵀ = I`, by Gram-Schmidt. LAPACK is slow on many tiny matrices."""
    rows: list[Any] = []
    for row in jnp.eye(precision.shape[-1], dtype=precision.dtype):
        for earlier in rows:
            row = row - earlier * jnp.sum(earlier * _times(precision, row), axis=-1, keepdims=True)
        rows.append(row / jnp.sqrt(jnp.sum(row * _times(precision, row), axis=-1, keepdims=True)))
    return jnp.stack(rows, axis=-2)


def _climb(log_density: Callable[[Any], Any], start: Any, spread: np.ndarray, used: np.ndarray) -> _Mode:
    """Each effect's mode. Where the log density is not concave, `spread` stands in for its curvature."""
    eye = jnp.eye(start.shape[1])
    flat, no_shift = eye / jnp.asarray(spread[..., None] ** 2), jnp.zeros(start.shape[1])

    def look(point: Any) -> tuple[Any, Any, Any]:
        # Effects are independent, so one shift of them all gives each its own derivatives.
        def slope(shift: Any) -> Any:
            gradient, level = jax.jacfwd(lambda shift: (log_density(point + shift),) * 2, has_aux=True)(shift)
            return gradient, (level, gradient)

        hessian, (level, gradient) = jax.jacfwd(slope, has_aux=True)(no_shift)
        precision = eye * ~used[..., None] - hessian
        concave = jnp.isfinite(_root(precision)).all(axis=(1, 2), keepdims=True)
        return level, jnp.nan_to_num(gradient, posinf=0, neginf=0), jnp.where(concave, precision, flat)

    def step(state: tuple[Any, _Mode, Any]) -> tuple[Any, _Mode, Any]:
        count, best, move = state
        trial = _Mode(best.point + move, *look(best.point + move), jnp.minimum(2 * best.length, 1.0))
        better = trial.level > best.level
        best = _Mode(
            *(
                jnp.where(jnp.expand_dims(better, tuple(range(1, new.ndim))), new, old)
                for new, old in zip(trial, best._replace(length=best.length / 4), strict=True)
            )
        )
        root = _root(best.precision)
        return count + 1, best, best.length[:, None] * _times(root.mT, _times(root, best.gradient))

    def unfinished(state: tuple[Any, _Mode, Any]) -> Any:
        count, best, move = state
        return (count == 0) | ((count < _MOST_STEPS) & (jnp.sum(move * best.gradient, axis=1) > _NEAR).any())

    ones, zeros = jnp.ones(len(start)), jnp.zeros(start.shape)
    return jax.lax.while_loop(unfinished, step, (0, _Mode(start, -jnp.inf * ones, zeros, flat, ones), zeros))[
        1
    ]


class Quadrature:
    """Integrals over `effects` at `draws`, of the exponential of `Σ powers · elements`.

    Where an integral `divides`, the draws must follow its integrand. One `seed` gives the same nodes each
    time.
    """

    def __init__(self, coordinates: Coordinates, effects: Effects, draws: Draws, memory: float) -> None:
        self._coordinates, self._effects, self._draws, self._memory = coordinates, effects, draws, memory
        self._used = effects.values >= 0
        self._bounds = [bound[effects.values] for bound in coordinates.bounds]
        self._own = self._on_line(draws)
        self._start, self._spread = self._own.mean(axis=0), np.maximum(self._own.std(axis=0), 1e-12)
        self._width = int(np.clip(memory / 64 / len(self._own), 1, len(effects.of_element)))
        dtype, shape = np.float64 if coordinates.program.graph.x64 else np.float32, effects.values.shape
        shapes = {
            _POWERS: effects.of_element.shape,
            _DIVIDES: (),
            _OWN: shape,
            _SHIFT: shape,
            _PICK: shape[:1],
        }
        inputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
        self._graph = coordinates.graph(
            self._outputs, inputs | {_WINDOW: jax.ShapeDtypeStruct((self._width,), np.int32)}
        )

    def _on_line(self, draws: Draws) -> np.ndarray:
        return to_line(self._coordinates.join(draws)[:, self._effects.values], *self._bounds)

    def at(self, draws: Draws) -> "Quadrature":
        """The same integrals at other draws, without tracing again."""
        other = copy.copy(self)
        other._draws, other._own = draws, self._on_line(draws)
        return other

    def __call__(
        self, powers: np.ndarray, seed: Sequence[int], *, divides: bool, window: np.ndarray = _FIRST
    ) -> Integrals:
        """The integrals, with the means of as many of the elements `window` as the memory budget allows."""
        rng = np.random.default_rng(seed)
        shift, pick = rng.random(self._own.shape, np.float32), rng.random(self._own.shape[:2], np.float32)
        draws = {**self._draws, _OWN: self._own, _SHIFT: shift, _PICK: pick}
        given = {_POWERS: powers, _DIVIDES: float(divides), _WINDOW: np.resize(window, self._width)}
        settings = {name: np.array([value]) for name, value in given.items()}
        outputs = evaluate(self._graph, _KEYS, draws, self._memory, settings)
        log_integral, picked, log_mean = (outputs[key][0] for key in _KEYS)
        return Integrals(log_integral, picked, log_mean[:, : len(window)])

    def _at(self, inputs: Mapping[str, Any], points: Any) -> tuple[Any, Any]:
        """Each effect's log density at `points` on the line, and the elements there."""
        coordinates, effects, used = self._coordinates, self._effects, self._used
        values, log_jacobian = from_line(points, *self._bounds)
        held = jnp.concatenate([jnp.ravel(inputs[name]) for name in coordinates.shapes])
        # A gather is much faster than a scatter. A value that is no effect's takes its own place in `held`.
        source = np.arange(len(held)) + used.size
        source[effects.values[used]] = np.flatnonzero(used)
        terms = coordinates.elements({**inputs, **coordinates.split(jnp.append(values, held)[source])})
        # Far nodes overflow, and count as impossible. But one parameter out of range makes its whole site
        # NaN, which would pass for other effects being impossible, so that NaN stays.
        spoilt = [jnp.isnan(term).all() & (term.size > 1) for term in terms]
        elements = jnp.concatenate(
            [
                jnp.where(jnp.isfinite(term) | all_nan, term, -jnp.inf)
                for term, all_nan in zip(terms, spoilt, strict=True)
            ]
        )
        parts = jnp.where(inputs[_POWERS] != 0, inputs[_POWERS] * elements, 0.0)
        level = jax.ops.segment_sum(parts, effects.of_element, len(used))
        return level + jnp.sum(jnp.where(used, log_jacobian, 0.0), axis=1), elements

    def _outputs(self, inputs: dict[str, Any]) -> Outputs:
        used, through_own = self._used, inputs[_DIVIDES] > 0
        mode = _climb(
            lambda points: self._at(inputs, points)[0], jnp.asarray(self._start), self._spread, used
        )
        root = _root(mode.precision)
        own = _times(root, _times(mode.precision, jnp.where(used, inputs[_OWN] - mode.point, 0.0))) / _WIDTH
        angle = jnp.where(through_own, jnp.arctan(own), jnp.pi * inputs[_SHIFT])
        log_volume = jnp.log(jnp.pi * _WIDTH * jnp.diagonal(root, axis1=1, axis2=2))

        def node(number: Any) -> tuple[Any, Any, Any]:
            standard = jnp.tan(angle + jnp.pi / NODES * (number * _STRIDES[: used.shape[1]] % NODES))
            standard = jnp.where(used, jnp.where(through_own & (number == 0), own, standard), 0.0)
            points = mode.point + _WIDTH * _times(root.mT, standard)
            level, elements = self._at(inputs, points)
            return (
                level + jnp.where(used, log_volume + jnp.log1p(standard**2), 0.0).sum(axis=1),
                elements[inputs[_WINDOW]],
                points,
            )

        log_parts, elements, points = jax.lax.map(node, jnp.arange(NODES))
        log_total = logsumexp(log_parts, axis=0)
        log_shares = log_parts - log_total
        picked = jnp.argmax(jnp.cumsum(jnp.exp(log_shares), axis=0) > inputs[_PICK] * (1 - 1e-5), axis=0)
        integrals = Integrals(
            log_total - np.log(NODES),
            from_line(points[picked, np.arange(len(used))], *self._bounds)[0],
            logsumexp(
                log_shares[:, jnp.asarray(self._effects.of_element)[inputs[_WINDOW]]] + elements, axis=0
            ),
        )
        return dict(zip(_KEYS, integrals, strict=True))
