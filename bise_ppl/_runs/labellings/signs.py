"""The search for values whose signs can change together, such as a factor and its loadings.

A "flip" is a set of elements whose signs change. It is a boolean vector over the elements of all the sites,
so that one flip after another is their exclusive or. There are too many flips to try them all. So a flip is
grown from one "piece", such as a whole site or a column of one: the piece that best restores the density is
added, until the density is as it was.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model.program import Program
from bise_ppl._runs.labellings.relabelling import (
    SIDE_DRAWS,
    SMALL_CHANGE,
    Move,
    Relabelling,
    Trials,
    centre_of,
    spaced,
)

# In a matrix with one of these supports, changing a factor's sign changes the signs of its row and column.
_MATRICES = ("CorrCholesky", "CorrMatrix", "LowerCholesky", "PositiveDefinite", "SoftplusLowerCholesky")
# These limits only bound the cost. Every model gets a coarse search, whose pieces are whole sites and the
# columns of narrow matrices. If that finds a flip, a fine search splits it into one flip for each factor,
# with pieces as small as single values. `_Growth` explains detours.
_COARSE_COLUMNS, _COARSE_PIECES, _COARSE_DETOURS = 8, 32, 4
_FINE_COLUMNS, _FINE_DETOURS = 64, 64
# A piece "repairs" a flip if adding it shrinks the flip's change in log density to this share or less.
# Smaller improvements are mostly chance, from values near zero that do not belong in the flip.
_REPAIR = 0.9
# An impossible point is given this loss of log density, so that differences stay finite.
_IMPOSSIBLE = -1e12


@dataclass(frozen=True)
class _Elements:
    """The elements of the sites `names`, laid end to end."""

    program: Program
    names: Sequence[str]

    def split(self, flip: np.ndarray) -> dict[str, np.ndarray]:
        """A flip as one mask for each site that it changes, in that site's shape."""
        masks, start = {}, 0
        for name in self.names:
            shape = self.program.sites[name].shape
            masks[name] = flip[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return {name: mask for name, mask in masks.items() if mask.any()}

    def piece(self, name: str, mask: np.ndarray | bool) -> np.ndarray:
        """The flip of the elements `mask` of one site."""
        shapes = {each: self.program.sites[each].shape for each in self.names}
        return np.concatenate(
            [np.broadcast_to(mask if each == name else False, shapes[each]).ravel() for each in shapes]
        )

    def columns(self, name: str, most: int, together: Collection[str] = ()) -> list[np.ndarray]:
        """One flip for each slice along the axis of site `name` that seems to index the factors.

        Only axes of length 2 to `most` are considered. The length that most of the sites `together` share is
        chosen, and ties go to the shortest.
        """
        site = self.program.sites[name]

        def rank(size: int) -> tuple[int, int]:
            return -sum(size in self.program.sites[each].shape for each in together), size

        count = min((size for size in site.shape if 1 < size <= most), key=rank, default=0)
        index = np.indices(site.shape, sparse=True)
        if site.support in _MATRICES:
            return [self.piece(name, (index[-1] == at) ^ (index[-2] == at)) for at in range(count)]
        axes = [axis for axis, size in enumerate(site.shape) if size == count]
        return [self.piece(name, index[axis] == at) for axis in axes for at in range(count)]

    def relabelling(self, flip: np.ndarray) -> Relabelling:
        """A flip as the exchange of two labels."""
        moves = [
            Move("reflect", (name,), centre=centre_of(self.program, name) or 0.0, where=mask)
            for name, mask in self.split(flip).items()
        ]
        return Relabelling(2, tuple(moves))


def _is_made_of(flip: np.ndarray, others: list[np.ndarray]) -> bool:
    """Whether some of the `others`, one after another, amount to `flip`. This is Gaussian elimination."""
    while others:
        pivot, *others = others
        at = pivot.argmax()
        flip, *others = (each ^ pivot if each[at] else each for each in (flip, *others))
    return not flip.any()


@dataclass(frozen=True)
class _Growth:
    """Grows flips by adding one of the `pieces` `(piece, element)` at a time.

    If no piece repairs the density, the search takes a detour: it adds the piece whose cost in log density
    has fallen most, compared with flipping that piece alone. Loadings need detours when their factors are
    integrated out, as the density is lowest with half of them flipped. A flip is given up after
    `most_detours`.
    """

    trials: Trials
    elements: _Elements
    pieces: np.ndarray
    most_detours: int

    def gains(self, flips: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """What each flip adds to the log density at a few draws. Flipping nothing counts as impossible."""
        few = self.trials.few
        gains = self.trials.gains(self.elements.relabelling(flip).swap(few) for flip in flips)
        return np.where(np.any(flips, axis=1)[:, None], np.maximum(gains, _IMPOSSIBLE), _IMPOSSIBLE)

    def from_seeds(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Grow a flip from each of the pieces whose indices are `seeds`.

        Returns two arrays `(seed, element)`: the flip that changed the density least during the growth, and
        every element that was flipped at some step.
        """
        alone = self.gains(self.pieces)
        flips, gains = self.pieces[seeds], alone[seeds]
        kept = np.eye(len(self.pieces), dtype=bool)[seeds]
        best, least, tried = flips.copy(), np.abs(gains).mean(axis=1), flips.copy()
        growing = least > 0
        while growing.any():
            rows = np.flatnonzero(growing)
            toggled = self.gains([flips[row] ^ piece for row in rows for piece in self.pieces])
            for row, after in zip(rows, np.split(toggled, len(rows)), strict=True):
                misfits = np.where(kept[row], np.inf, np.abs(after).mean(axis=1))
                at = misfits.argmin()
                if misfits[at] > _REPAIR * np.abs(gains[row]).mean():
                    is_free = ~kept[row] & ~(self.pieces & flips[row]).any(axis=1)
                    relief = np.where(is_free, (after - gains[row] - alone).mean(axis=1), -np.inf)
                    at = relief.argmax()
                    kept[row, at] = True
                    if not relief[at] > 0 or kept[row].sum() > 1 + self.most_detours:
                        growing[row] = False
                        continue
                flips[row] ^= self.pieces[at]
                gains[row] = after[at]
                tried[row] |= flips[row]
                if misfits[at] < least[row]:
                    best[row], least[row] = flips[row], misfits[at]
                growing[row] = least[row] > 0
        return best, tried

    def independent(self, flips: Sequence[np.ndarray]) -> list[tuple[np.ndarray, bool]]:
        """A basis of small flips for those `flips` that keep the density or lead to an unvisited mode.

        Each is paired with a flag that says whether it leaves the density exactly as it was.
        """
        candidates = list({flip.tobytes(): flip for flip in flips}.values())
        ranked = sorted(
            zip(candidates, self.gains(candidates), strict=True),
            key=lambda pair: (pair[1].any(), pair[0].sum()),
        )
        found: list[tuple[np.ndarray, bool]] = []
        for candidate, gains in ranked:
            if not self._matters(candidate, gains) or _is_made_of(candidate, [flip for flip, _ in found]):
                continue
            # An earlier flip is cancelled out of this one wherever that makes it smaller, so that each flip
            # changes a single factor.
            flip = candidate
            for earlier, _ in found * 2:
                flip = min(flip, flip ^ earlier, key=np.sum)
            own_gains = gains if flip is candidate else self.gains([flip])[0]
            if self._matters(flip, own_gains):
                found.append((flip, not own_gains.any()))
        return found

    def _matters(self, flip: np.ndarray, gains: np.ndarray) -> bool:
        return not gains.any() or self.trials.is_unvisited(self.elements.relabelling(flip), (0, 1), gains)


def _coarse(trials: Trials, elements: _Elements) -> list[np.ndarray]:
    """The flips that are found when the pieces are whole sites and the columns of narrow matrices."""
    sites = {name: trials.program.sites[name] for name in elements.names}
    pieces = [elements.piece(name, True) for name, site in sites.items() if site.support not in _MATRICES]
    for name, site in sites.items():
        if sum(size > 1 for size in site.shape) > 1:
            pieces += elements.columns(name, _COARSE_COLUMNS)
    if not pieces:
        return []
    growth = _Growth(trials, elements, np.array(pieces[:_COARSE_PIECES]), _COARSE_DETOURS)
    flips, _ = growth.from_seeds(list(range(len(growth.pieces))))
    return [flip for flip, _ in growth.independent(list(flips))]


def _by_factor(
    trials: Trials, elements: _Elements, coarse: list[np.ndarray]
) -> list[tuple[np.ndarray, bool]]:
    """The `coarse` flips split into one for each factor, with a flag for whether it keeps the density."""
    pending = np.any(coarse, axis=0)
    flipped, pieces = elements.split(pending), []
    for name in elements.names:
        # Sites that the coarse flips leave alone get pieces too. The factors' correlations, for example, do
        # not change when all the factors flip, but do when only one does.
        most = _FINE_COLUMNS if name in flipped else _COARSE_COLUMNS
        pieces += elements.columns(name, most, flipped) or [elements.piece(name, True)]
    growth, flips = _Growth(trials, elements, np.array(pieces), _FINE_DETOURS), []
    for seed, piece in enumerate(pieces):
        if (piece & pending).any():
            (flip,), (tried,) = growth.from_seeds([seed])
            flips.append(flip)
            pending &= ~(flip if growth.independent([flip]) else tried)
    return growth.independent(flips + coarse)


def _frames(trials: Trials, flips: Sequence[Relabelling]) -> np.ndarray:
    """The values that each flip changes, `(draw, value, flip)`. The flips must match in sites and size."""
    some = spaced({name: trials.draws[name] for name in flips[0].sites}, SIDE_DRAWS)
    by_flip = [[some[move.sites[0]][:, move.where] for move in flip.moves] for flip in flips]
    return np.stack([np.concatenate(values, axis=1, dtype=float) for values in by_flip], axis=-1)


def _keep_their_handedness(trials: Trials, flips: Sequence[Relabelling]) -> bool:
    """Whether the draws of some factors seldom or never reach their mirror image.

    If each factor still takes both signs freely, the factors must be changing sign by rotating together.
    """
    frames = _frames(trials, flips)
    if frames.shape[1] < frames.shape[2]:
        return False
    # Each draw is paired with the one a sixteenth of the sample away. The two are nearly independent, and
    # with a few chains most pairs lie in one chain. A positive determinant means the same handedness.
    later = np.roll(frames, len(frames) // 16, axis=0)
    return np.mean(np.linalg.det(frames.swapaxes(1, 2) @ later) > 0) > thresholds.LABELS_MIXED


def _rotated(trials: Trials, first: Relabelling, second: Relabelling) -> dict[str, np.ndarray]:
    """A few draws, with the two factors that `first` and `second` flip rotated together by one radian."""
    draws = trials.few
    for one, other in zip(first.moves, second.moves, strict=True):
        values = draws[one.sites[0]]
        turned = (values[:, one.where] + 1j * values[:, other.where]) * np.exp(1j)
        values[:, one.where], values[:, other.where] = turned.real, turned.imag
    return draws


def _can_rotate(trials: Trials, flips: Sequence[Relabelling]) -> bool:
    """Whether some factors can be rotated, with no change in density, to where the draws do not go.

    `flips` has one flip for each factor. They match in sites and size, and each keeps the density.
    """
    mixed = [trials.one_sidedness(flip) < thresholds.LABELS_MIXED for flip in flips]
    if sum(mixed) > 1 and _keep_their_handedness(trials, list(itertools.compress(flips, mixed))):
        return True
    pairs = itertools.combinations(range(len(flips)), 2)
    rotated = (_rotated(trials, flips[i], flips[j]) for i, j in pairs if not (mixed[i] and mixed[j]))
    return bool((np.abs(trials.gains(rotated)) < SMALL_CHANGE).all(axis=1).any())


def _rotating_sites(trials: Trials, exact: Collection[Relabelling]) -> Iterator[str]:
    """The sites of factors that can be rotated with no change in density.

    `exact` are flips that keep the density. The candidates are groups of them that change equally many values
    of the same sites.
    """
    alike = defaultdict(list)
    for flip in exact:
        alike[tuple((move.sites, np.sum(move.where)) for move in flip.moves)].append(flip)
    for flips in alike.values():
        if len(flips) > 1 and _can_rotate(trials, flips):
            yield from flips[0].sites


def find(trials: Trials, names: Sequence[str]) -> tuple[list[Relabelling], list[str]]:
    """The flips of sign among the sites `names` that the draws never made, and the sites that can rotate."""
    program = trials.program
    signed = [
        name
        for name in names
        if centre_of(program, name) is not None or program.sites[name].support in _MATRICES
    ]
    elements = _Elements(program, signed)
    coarse = _coarse(trials, elements)
    if not coarse:
        return [], []
    flips = [
        (elements.relabelling(flip), is_exact) for flip, is_exact in _by_factor(trials, elements, coarse)
    ]
    rotating = _rotating_sites(trials, [flip for flip, is_exact in flips if is_exact])
    return [flip for flip, _ in flips if trials.one_sidedness(flip) >= thresholds.LABELS_MIXED], list(
        rotating
    )
