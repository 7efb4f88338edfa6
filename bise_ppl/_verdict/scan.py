"""The probe's line scan, which finds mass that no gradient leads to: a second mode, a spike or a plateau.

Lines pass through some of a target's draws. They follow the axes of the unconstrained space, and lead towards
the places where symmetries usually put a second mode. `core/lines.py` integrates the density along them.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._model.space import Space
from bise_ppl._types import Shape
from bise_ppl.core import lines as quadrature
from bise_ppl.core.lines import Nodes

# These limits trade how much the scan covers against its cost, which is about 30 evaluations of the density
# for each line.
MOST_DIRECTIONS, MOST_COMPONENTS = 64, 4
# A bounded site's coordinate is a logarithm or a logit. A line moves it by at most this much, a factor of
# 160,000 in the value, since much farther out float32 turns many densities into noise.
LONGEST_LOG_LINE = 12.0
# A site whose first axis is at most this long may hold a mixture's components, whose labels could be swapped.
FEW_COMPONENTS = 4
# A block's density is evaluated at this many points for each target at a time, so that it compiles once.
_PER_CALL = 64
# This number replaces an sd or a length of 0, to avoid dividing by zero.
_TINY = 1e-100

# A pair of arrays: the directions `(target, direction, coordinate)`, and the landmarks `(target, direction,
# repeat, landmark)`, which are the positions on each line where a mode or a spike is likely.
_Course = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Lines:
    """Lines laid out as `shape`, `(target, direction, repeat)`, and numbered in that order.

    Each direction has several parallel lines, its repeats. Line `i` passes through the draw `start[i]` of its
    target, which is at `origin[i]`. Positions on it are in posterior sds from that draw, so `direction` is
    one sd long. `reach` is how far the line may go, and `landmarks` are positions where a peak is likely.
    `span` `(2, line)` holds the least and the greatest position of the draws along each line.
    """

    shape: Shape
    start: np.ndarray
    origin: np.ndarray
    direction: np.ndarray
    reach: np.ndarray
    landmarks: np.ndarray
    span: np.ndarray

    def points(self, line: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Positions on lines as points of the space."""
        return self.origin[line] + position[:, None] * self.direction[line]

    def first_nodes(self, rng: np.random.Generator) -> Nodes:
        """The nodes from which the quadrature starts."""
        return quadrature.first_nodes(self.reach, self.landmarks, rng)

    def typical(self, nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """Sum `values` `(..., node)` along each line, and average the absolute sums within each direction.

        The largest of three or more lines is left out, so that no single draw decides. The result is
        `(..., direction)`, for the directions that have nodes.
        """
        sums = np.abs(np.add.reduceat(values, nodes.starts, axis=-1))
        sums = np.sort(sums.reshape(*values.shape[:-1], -1, self.shape[2]), axis=-1)
        return (sums[..., :-1] if self.shape[2] > 2 else sums).mean(axis=-1)

    def severity(self, nodes: Nodes, unseen: np.ndarray) -> np.ndarray:
        """How far the shares `unseen` would move a probability or a mean, for each direction.

        `unseen` holds each node's share of its line's mass, or 0 where the draws cover the node. A target
        fails if the result is over `1 / √ess`.
        """
        mass, bias = self.typical(nodes, unseen), self.typical(nodes, unseen * nodes.position)
        return np.maximum(mass / thresholds.MOST_MISSED_MASS, bias / thresholds.MOST_BIAS)

    def is_outside(self, nodes: Nodes) -> np.ndarray:
        """Which nodes lie over one sd outside the draws' range. The margin allows for an ordinary tail."""
        first, last = self.span[:, nodes.line]
        return (nodes.position < first - 1) | (nodes.position > last + 1)


def _axes(
    space: Space, names: Collection[str] | None, movable: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The `movable` coordinates of the sites `names`, or of all, in a random order.

    The sites take turns, so that a large site does not crowd out a small one.
    """
    turn = np.full(len(movable), np.inf)
    for name, site in space.coordinates.items():
        if names is None or name in names:
            own = site.ravel()[movable[site.ravel()]]
            turn[own] = rng.permutation(len(own))
    return np.argsort(turn, kind="stable")[: np.isfinite(turn).sum()]


def _mirror_images(sites: list[np.ndarray], mean: np.ndarray) -> Iterator[np.ndarray]:
    """`mean` `(target, coordinate)` with the signs of whole sites flipped, or with their labels swapped."""

    def moved(places: list[np.ndarray], sources: list[np.ndarray], sign: float) -> np.ndarray:
        image = mean.copy()
        for place, source in zip(places, sources, strict=True):
            image[:, place] = sign * mean[:, source]
        return image

    if components := [site for site in sites if site.ndim and 1 < len(site) <= FEW_COMPONENTS]:
        yield moved(components, [site[::-1] for site in components], 1.0)
    yield from (moved([site], [site], -1.0) for site in sites if site.size > 1)
    if len(sites) > 2:
        yield moved(sites, sites, -1.0)
    for first, second in itertools.combinations(sites, 2):
        yield moved([first, second], [first, second], -1.0)
        if first.shape == second.shape:
            yield moved([first, second], [second, first], 1.0)


def component_means(space: Space, target: Program, draws: Draws, memory: float) -> np.ndarray | None:
    """The means of a mixture prior's components at some draws, `(draw, coordinate, component)`, if any.

    The narrowest come first. A coordinate with no mixture prior has 0.
    """
    keys = [
        key for key in target.graph.keys("peaks") if key[1] in space.free and key[1] not in target.resized
    ]
    if not keys:
        return None
    means = {name: value for (_, name), value in evaluate(target.graph, keys, draws, memory).items()}
    mixed, places = np.concatenate([space.coordinates[name].ravel() for name in means]), []
    for at in range(min(max(value.shape[-1] for value in means.values()), MOST_COMPONENTS)):
        moved = {name: value[..., at % value.shape[-1]] for name, value in means.items()}
        points = space.unconstrain({**draws, **moved}, memory)
        every = np.arange(points.shape[1])
        is_mean = np.isin(every, mixed) & np.isfinite(points)
        places.append(np.where(is_mean, points, 0.0))
    return np.stack(places, axis=-1)


def _along_axes(axes: np.ndarray, sd: np.ndarray, own: np.ndarray, peaks: np.ndarray) -> _Course:
    """Lines along `axes`, through draws that have the coordinates `own` `(target, axis, repeat)` there.

    The landmarks are 0 and the prior's `peaks` `(..., peak)`, where a spike is likely, and `-own`, where a
    mirror-image mode is likely.
    """
    direction = np.zeros((len(sd), len(axes), sd.shape[1]))
    direction[:, np.arange(len(axes)), axes] = sd[:, axes]
    own, own_sd = own[..., None], sd[:, axes, None, None]
    unit = np.maximum(own_sd, _TINY)
    # The landmark for the value 0 is put just beside 0, because a density may be infinite at 0 itself.
    places = np.concatenate([np.broadcast_to(1e-10 * unit, own.shape), -own, peaks], axis=-1)
    return direction, (places - own) / unit


def _towards(images: np.ndarray, mean: np.ndarray, sd: np.ndarray, shape: tuple[int, ...]) -> _Course:
    """The directions from the mean to its mirror `images` `(target, image, coordinate)`.

    All the landmarks lie at the distance of the image. `shape` is their `(repeat, landmark)` shape.
    """
    mean, sd = mean[:, None], sd[:, None]
    step = np.where(sd > 0, images - mean, 0.0)
    in_sds = step / np.maximum(sd, _TINY)
    length = np.linalg.norm(in_sds, axis=-1, keepdims=True)
    return step / np.maximum(length, _TINY), np.broadcast_to(length[..., None], (*length.shape[:2], *shape))


def _reach(space: Space, direction: np.ndarray) -> np.ndarray:
    """How far each direction may go before it moves a bounded site by `LONGEST_LOG_LINE`."""
    return LONGEST_LOG_LINE / np.abs(direction[..., space.logarithms]).max(axis=-1, initial=_TINY)


def _movable(space: Space, points: np.ndarray, fixed: Mapping[str, np.ndarray]) -> np.ndarray:
    """Which coordinates lines may move: those that vary among the `points`, and are not angles or `fixed`."""
    movable = (np.ptp(points, axis=1) > 0).any(axis=0) & ~space.angles
    for name, marked in fixed.items():
        site = space.coordinates[name]
        movable[site[np.broadcast_to(marked, site.shape)]] = False
    return movable


def _through(space: Space, points: np.ndarray, start: np.ndarray, course: _Course) -> Lines:
    """Lines along `course`, through the draws with the indices `start` `(target, direction, repeat)`.

    `points` `(target, draw, coordinate)` holds all the draws.
    """
    direction, landmarks = course
    origin = points[np.arange(len(points))[:, None, None], start]
    # A point's position along a line is its projection onto it, with every coordinate in sds.
    dual = direction / np.square(np.maximum(points.std(axis=1), _TINY))[:, None]
    projected, own = dual @ points.swapaxes(1, 2), np.einsum("tdc,tdrc->tdr", dual, origin)
    span = np.stack([projected.min(axis=-1), projected.max(axis=-1)])[..., None] - own
    direction = np.broadcast_to(direction[:, :, None], origin.shape)
    by_line = start, origin, direction, _reach(space, direction), landmarks
    first, origin, direction, reach, landmarks = (each.reshape(-1, *each.shape[3:]) for each in by_line)
    return Lines(start.shape, first, origin, direction, reach, landmarks, span.reshape(2, -1))


def lay_lines(
    space: Space,
    points: np.ndarray,
    most: int,
    rng: np.random.Generator,
    *,
    most_repeats: int,
    names: Collection[str] | None = None,
    fixed: Mapping[str, np.ndarray] | None = None,
    peaks: np.ndarray | None = None,
) -> Lines | None:
    """Up to `most` lines for each target through its `points` `(target, draw, coordinate)`, or None.

    The lines follow the axes of the sites `names`, by default all, or lead to mirror images of the mean. Each
    direction gets at most `most_repeats` lines. No line moves an angle, or an element that `fixed` marks.
    `peaks` is from `component_means`, at the same draws. None means that no coordinate can move.
    """
    targets, draws, size = points.shape
    mean, sd, movable = points.mean(axis=1), points.std(axis=1), _movable(space, points, fixed or {})
    count = min(most, MOST_DIRECTIONS)
    whole_sites = [site for site in space.coordinates.values() if site.size and movable[site].all()]
    # At most a quarter of the directions lead to mirror images, and the rest follow axes.
    mirrored = itertools.islice(_mirror_images(whole_sites, mean), count // 4)
    images = np.reshape(list(mirrored), (-1, *mean.shape))
    axes = _axes(space, names, movable, rng)[: count - len(images)]
    if not len(axes):
        return None

    count = len(axes) + len(images)
    start = rng.integers(draws, size=(targets, count, min(most // count, most_repeats)))
    on_axes = start[:, : len(axes)], axes[:, None]
    peaks = np.zeros((draws, size, 0)) if peaks is None else peaks
    straight = _along_axes(axes, sd, points[np.arange(targets)[:, None, None], *on_axes], peaks[on_axes])
    slanted = _towards(images.swapaxes(0, 1), mean, sd, straight[1].shape[2:])
    direction, landmarks = (np.concatenate(pair, axis=1) for pair in zip(straight, slanted, strict=True))
    return _through(space, points, start, (direction, landmarks))


def marginal_lines(
    space: Space, points: np.ndarray, most: int, rng: np.random.Generator, names: Collection[str] | None
) -> Lines | None:
    """Up to `most` lines through one target's `points` `(draw, coordinate)`, into the tails of sites `names`.

    A line along an axis holds the other coordinates still, so it shows only a conditional distribution, which
    may be far narrower than the marginal. So other lines follow the regression of all the coordinates on one
    coordinate, or on the sum or the difference of two. For a normal posterior these show its marginal.
    """
    movable, count = _movable(space, points[None], {}), min(most // 2, MOST_DIRECTIONS)
    axes = _axes(space, names, movable, rng)[: count // 2]
    if not len(axes):
        return None
    centred, sd = (points - points.mean(axis=0)) * movable, points.std(axis=0)
    own = list((centred[:, axes] / sd[axes]).T)
    pairs = (first + sign * second for first, second in itertools.combinations(own, 2) for sign in (-1, 1))
    features = np.array(list(itertools.islice(itertools.chain(own, pairs), count - len(axes))))
    regressions = features @ centred / len(points) / np.maximum(features.std(axis=1, keepdims=True), 1e-6)
    direction = np.r_[(axes[:, None] == np.arange(len(sd))) * sd, regressions][None]
    start = rng.integers(len(points), size=(1, direction.shape[1], min(most // direction.shape[1], 4)))
    return _through(space, points[None], start, (direction, np.zeros((*start.shape, 1))))


class BlockDensity(Protocol):
    """Each target's log density at its own points `(target, point, coordinate)`, Jacobian included."""

    def __call__(self, points: np.ndarray, /) -> np.ndarray:
        """The log densities, as an array `(target, point)`."""


class Found(NamedTuple):
    """For each target: whether it has `unseen` mass outside its draws, and the `point` where most of that is.

    `spike` is the coordinate of a spike that holds too much mass to ignore, or -1.
    """

    unseen: np.ndarray
    point: np.ndarray
    spike: np.ndarray


def _by_target(log_density: BlockDensity, lines: Lines) -> quadrature.LogDensity:
    """Adapt `log_density` to take flat arrays of nodes, by calling it with `_PER_CALL` points per target."""
    targets, per_target = lines.shape[0], math.prod(lines.shape[1:])

    def at_nodes(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        target, values = line // per_target, np.empty(len(line))
        call, slot = np.divmod(np.arange(len(line)) - np.searchsorted(target, target), _PER_CALL)
        for number in range(call.max() + 1):
            own = np.flatnonzero(call == number)
            packed = np.repeat(lines.origin[::per_target].reshape(targets, 1, -1), _PER_CALL, axis=1)
            packed[target[own], slot[own]] = lines.points(line[own], position[own])
            values[own] = np.asarray(log_density(packed))[target[own], slot[own]]
        return values

    return at_nodes


def of_fresh_draws(
    space: Space,
    log_density: BlockDensity,
    points: np.ndarray,
    ess: np.ndarray,
    rng: np.random.Generator,
    memory: float,
    *,
    repeats: int = 1,
) -> Found:
    """Scan a block of targets, each with its own equally weighted `points` `(target, draw, coordinate)`.

    Such draws have no other density to be compared with, so mass is unseen where it lies outside their range.
    Each direction gets `repeats` lines, and `log_density` always gets `_PER_CALL` points for each target.
    """
    targets, points = len(points), np.asarray(points, float)
    peaks = None
    if space.program.graph.keys("peaks") and not space.held:
        peaks = component_means(space, space.program, space.constrain(points[0], {}, memory)[0], memory)
    lines = lay_lines(space, points, MOST_DIRECTIONS * repeats, rng, peaks=peaks, most_repeats=repeats)
    if lines is None:
        return Found(np.zeros(targets, bool), points[:, 0], np.full(targets, -1))
    with np.errstate(all="ignore"):
        nodes, values = quadrature.refine(lines.first_nodes(rng), _by_target(log_density, lines))
        share = quadrature.shares(nodes, values + np.log(nodes.widths))
    outside, target = share * lines.is_outside(nodes), nodes.line // math.prod(lines.shape[1:])
    narrow = share * (nodes.widths < thresholds.SPIKE_WIDTH * nodes.widths[nodes.draws])

    ess = np.repeat(ess, lines.shape[1])
    unseen = (lines.severity(nodes, outside) * np.sqrt(ess) > 1).reshape(targets, -1)
    spiked = (lines.typical(nodes, narrow) * np.sqrt(ess) > thresholds.MOST_MISSED_MASS).reshape(targets, -1)
    # Spikes are reported only along the axes, which are the lines that move a single coordinate. A peak that
    # is sharp along a slanted line is only a ridge of the density.
    moving = (lines.direction[:: lines.shape[2]] != 0).reshape(*spiked.shape, -1)
    spiked = (spiked[..., None] & moving & (moving.sum(axis=-1, keepdims=True) == 1)).any(axis=1)
    order = np.lexsort((-outside * np.abs(nodes.position), target))
    heaviest = order[np.searchsorted(target, np.arange(targets))]
    spike = np.where(spiked.any(axis=1), spiked.argmax(axis=1), -1)
    return Found(unseen.any(axis=1), lines.points(*nodes.take(heaviest)), spike)
