"""Every run's density at every run's draws, and the mixtures that follow from it."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import BiseError
from bise_ppl._model import density, program, settings
from bise_ppl._model.density import Density, Draws
from bise_ppl._runs.run import Run
from bise_ppl.core import normalizers
from bise_ppl.core.batches import Batches
from bise_ppl.core.columns import Columns
from bise_ppl.core.mixture import Mixture
from bise_ppl.core.weights import Estimate

# This many draws represent each run where a rough answer will do, as in choosing the nearest run. The number
# is a judgement, which trades memory against the accuracy of that choice and nothing else.
SAMPLED = 64
# A run counts as a copy of another if more than the share `_REPEATED` of its draws occur in the other. The
# test is skipped for a run whose draws often coincide by chance: more than the share `_BY_CHANCE` of its
# first half recurs in its second half. Both shares are judgements: independent runs have next to no draws in
# common, and a copy that was thinned or cut short has nearly all.
_REPEATED, _BY_CHANCE = 0.1, 0.01


def take(draws: Draws, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The draws at the indices `rows`, for every site. Asking for all of them in order copies nothing."""
    whole = np.array_equal(rows, np.arange(len(next(iter(draws.values())))))
    return {name: value if whole else value[rows] for name, value in draws.items()}


def latent_shapes(run: Run) -> dict[str, tuple[int, ...]]:
    """The shape of each latent site. Runs can be pooled only if these shapes are equal."""
    return {name: value.shape[2:] for name, value in run.draws.items()}


def has_model_of(run: Run, first: Run) -> bool:
    """Whether two runs' models are equal or give the same density, as after a notebook cell is run again."""
    if run.model == first.model:
        return True
    spec = replace(run.program.spec, model=first.model)
    try:
        twin = program.trace(spec, run.program.latents, run.program.graph.x64)
    except Exception:
        return False
    return density.of(twin.graph).keys() == density.of(run.program.graph).keys()


def _hashes(run: Run, dtype: type) -> np.ndarray:
    """A hash of each draw, which is equal for draws that are equal in the precision `dtype`."""
    values = [run.flat[name].reshape(run.size, -1)[:, :8] for name in sorted(run.flat)]
    with np.errstate(over="ignore"):
        bits = np.concatenate(values, axis=1, dtype=dtype).view(np.uint32)
    return bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)


def _share_found(hashes: np.ndarray, among_sorted: np.ndarray) -> float:
    """The share of `hashes` that occur in `among_sorted`, estimated from about 200 of them."""
    some = hashes[:: max(1, len(hashes) // 200)]
    return float(np.mean(among_sorted.take(np.searchsorted(among_sorted, some), mode="clip") == some))


def _twins(runs: Sequence[Run]) -> np.ndarray:
    """For each run, the number of the longest run whose draws it copies, or its own number if it is no copy.

    This keeps copied draws from counting twice.
    """
    twins = np.arange(len(runs))
    # Draws are also compared in float32, since a copy may have been rounded to it. But draws coincide by
    # chance where they are discrete, or where float32 rounds them coarsely at a large offset. Comparing a
    # run's two halves shows how often that happens.
    precisions: list[type] = [np.float32, np.float64]
    hashes = [{dtype: _hashes(run, dtype) for dtype in precisions} for run in runs]
    # For each run, this holds the sorted hashes of its draws, in the coarsest precision at which its draws
    # seldom coincide.
    identifying: list[dict[type, np.ndarray]] = [{} for _ in runs]
    for own, kept in zip(hashes, identifying, strict=True):
        for dtype, values in own.items():
            early, late = np.array_split(values, 2)
            if not kept and _share_found(early, np.sort(late)) < _BY_CHANCE:
                kept[dtype] = np.sort(values)

    def repeats(number: int, other: int) -> bool:
        for dtype, ordered in identifying[other].items():
            if _share_found(hashes[number][dtype], ordered) > _REPEATED and identifying[number]:
                return True
        return np.array_equal(hashes[number][np.float64], hashes[other][np.float64])

    distinct: list[int] = []
    for number in sorted(range(len(runs)), key=lambda number: -runs[number].size):
        twins[number] = next((other for other in distinct if repeats(number, other)), number)
        if twins[number] == number:
            distinct.append(number)
    return twins


class PooledDraws:
    """The draws of `runs`, laid end to end, and the runs' densities at them.

    The log densities leave out `common`, the terms that every run has. `known` holds the values of terms by
    id, so that no term is evaluated twice at a draw. Several threads may use one instance: `known` grows
    under a lock, and an entry of `columns` is replaced whole.
    """

    def __init__(
        self, runs: Sequence[Run], memory: float, known: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.runs, self.memory, self.known = tuple(runs), memory, dict(known or {})
        self._lock = threading.Lock()
        self.program = runs[0].program
        self.owner = np.repeat(np.arange(len(runs)), [run.size for run in runs])
        self.num_draws = len(self.owner)
        self.draws = (
            runs[0].flat
            if len(runs) == 1
            else {name: np.concatenate([run.flat[name] for run in runs]) for name in runs[0].flat}
        )
        self.densities = [run.density for run in runs]
        self.terms = {name: term for terms in self.densities for name, term in terms.items()}
        self.common = density.shared(self.densities)
        self.batches = Batches([run.layout for run in runs])
        self.r_eff = np.array([1 / run.mixing.typical_time for run in runs])
        self.twins = _twins(runs) if len(runs) > 1 else np.zeros(1, int)
        log_density = np.stack([self._log_density(number) for number in range(len(runs))])
        self.own_log_density = log_density[self.owner, np.arange(self.num_draws)]
        self.usable = np.isfinite(self.own_log_density)
        impossible = np.bincount(self.owner, ~self.usable) / np.bincount(self.owner)
        if impossible.max() > thresholds.MOST_IMPOSSIBLE:
            raise BiseError(
                f"{impossible.max():.0%} of the draws of run {impossible.argmax()} are impossible under its "
                "own model and settings. Check both."
            )
        self.mixtures = self._mix(log_density)
        # For each mixture, this caches the work on the quantities that the last request summarised, so that
        # the next request can reuse it.
        self.columns: dict[Mixture | None, tuple[object, list[Columns]]] = {}

    def rows(self, number: int) -> np.ndarray:
        """The indices of the pooled draws that belong to run `number`."""
        return np.flatnonzero(self.owner == number)

    def rows_by_batch(self, number: int) -> np.ndarray:
        """The indices of run `number`'s draws that have a finite log density, sorted by batch."""
        rows = np.flatnonzero((self.owner == number) & self.usable)
        return rows[np.argsort(self.batches.of_draw[rows], kind="stable")]

    @cached_property
    def sampled(self) -> np.ndarray:
        """The indices `(run, SAMPLED)` of a few evenly spaced draws of each run."""
        return np.stack(
            [
                self.rows(number)[np.linspace(0, run.size - 1, SAMPLED).astype(int)]
                for number, run in enumerate(self.runs)
            ]
        )

    @cached_property
    def differing(self) -> dict[str, list[object]]:
        """The settings on which the runs disagree."""
        return settings.differing([run.settings for run in self.runs])

    @cached_property
    def diverging(self) -> np.ndarray:
        """Which draws are known to end a divergent transition."""
        marks = [(run.recording.diverging, run.size) for run in self.runs]
        return np.concatenate([np.zeros(size, bool) if own is None else own.ravel() for own, size in marks])

    @cached_property
    def of_one_model(self) -> bool:
        """Whether all the runs have one model. It is False only if a run was made at another model."""
        return all(has_model_of(run, self.runs[0]) for run in self.runs)

    def with_runs(self, runs: Sequence[Run]) -> "PooledDraws":
        """A new pool with `runs` added. The old runs are not evaluated at each other's draws again."""
        return PooledDraws([*self.runs, *runs], self.memory, self.known)

    def term_values(self, terms: Density) -> dict[str, np.ndarray]:
        """The values of `terms`, which belong to the runs' densities, at every draw. They are cached."""
        with self._lock:
            done = {name: len(self.known.get(name, ())) for name in terms}
            for start in set(done.values()) - {self.num_draws}:
                rest = {name: value[start:] for name, value in self.draws.items()}
                due = {name: term for name, term in terms.items() if done[name] == start}
                values = density.term_values(due, rest, self.memory)
                self.known = self.known | {
                    name: np.r_[self.known.get(name, []), values[name]] for name in due
                }
            return {name: self.known[name] for name in terms}

    def _log_density(self, number: int) -> np.ndarray:
        run, own = self.runs[number], self.densities[number]
        if run.graph is None:
            values = np.full(self.num_draws, -np.inf)
            values[self.rows(number)] = np.ravel(np.asarray(run.recording.proposal))
            return values
        terms = density.difference(own, self.common)
        values = density.add_up(terms, self.term_values(terms), own, (1, self.num_draws)).log_density[0]
        return np.where(values < np.inf, values, -np.inf)

    def _mix(self, log_density: np.ndarray) -> list[Mixture]:
        distinct = np.unique(self.twins)
        # A run whose density is known only at its own draws cannot be mixed with any other.
        apart = [number for number in distinct if self.runs[number].graph is None]
        groups = [(np.array([number]), np.zeros(1)) for number in apart]
        scored = np.setdiff1d(distinct, apart)
        if len(scored):
            _, densities, owner = self._part(log_density, scored)
            groups += [(scored[members], guess) for members, guess in normalizers.connect(densities, owner)]
        return [
            Mixture(runs, *self._part(log_density, runs), self.r_eff[runs], self.batches, guess)
            for runs, guess in sorted(groups, key=lambda group: group[0][0])
        ]

    def _part(self, log_density: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arrays that a mixture of only these `runs` needs.

        They are the indices of the runs' usable draws, the runs' log densities at those draws, and for each
        draw the position in `runs` of the run that made it.
        """
        index = np.flatnonzero(np.isin(self.owner, runs) & self.usable)
        whole = len(runs) == len(log_density) and len(index) == self.num_draws
        return (
            index,
            log_density if whole else log_density[np.ix_(runs, index)],
            np.searchsorted(runs, self.owner[index]),
        )

    def place(self, number: int) -> tuple[Mixture, int]:
        """The mixture that holds a run's draws, and the run's position in it."""
        twin = self.twins[number]
        mixture = next(mixture for mixture in self.mixtures if twin in mixture.runs)
        return mixture, int(np.searchsorted(mixture.runs, twin))

    def log_constant(self, number: int) -> Estimate:
        """A run's log normalising constant. It can be compared only with those of runs in its mixture."""
        mixture, position = self.place(number)
        return Estimate(mixture.log_z[position, None], mixture.log_z_error_terms[:, position, None])

    def are_linked(self, one: int, other: int) -> bool:
        """Whether two runs are in the same mixture, so that their normalising constants can be compared."""
        return self.place(one)[0] is self.place(other)[0]

    def __reduce__(self) -> tuple[object, ...]:
        return PooledDraws, (self.runs, self.memory, self.known)
