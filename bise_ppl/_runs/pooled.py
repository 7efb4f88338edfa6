"""Every run's density at every run's draws, and the mixtures that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model import density, program, settings
from bise_ppl._model.density import Density, Draws
from bise_ppl._runs.run import Run
from bise_ppl.core import normalizers
from bise_ppl.core.batches import Batches
from bise_ppl.core.mixture import Mixture

# A few draws of each run stand for it where a rough answer will do.
SAMPLED = 64
# float32 can round a draw just past a bound. More impossible draws than this are not the model's at all.
MOST_IMPOSSIBLE = 0.01


def take(draws: Draws, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Some rows of every site. Asking for all of them in order copies nothing."""
    whole = np.array_equal(rows, np.arange(len(next(iter(draws.values())))))
    return {name: value if whole else value[rows] for name, value in draws.items()}


def _check_same_model(first: Run, run: Run, number: int) -> None:
    had, has = ({name: value.shape[2:] for name, value in each.draws.items()} for each in (first, run))
    if had != has:
        name = next(name for name in [*had, *has] if had.get(name) != has.get(name))
        one, other = (f"has shape {shapes[name]}" if name in shapes else "is absent" for shapes in (had, has))
        raise BiseError(
            f"Runs 0 and {number} are of different models: the latent site {name!r} {one} in run 0 "
            f"and {other} in run {number}. Pool only runs with the same latent sites."
        )
    if run.model == first.model:
        return
    try:
        twin = program.trace(
            replace(run.program.spec, model=first.model), run.program.latents, run.program.graph.x64
        )
        same = density.of(twin.graph).keys() == density.of(run.program.graph).keys()
    except Exception:
        same = False
    if not same:
        raise BiseError(
            f"Runs 0 and {number} are of different models ({settings.show(first.model)} and "
            f"{settings.show(run.model)}). Pool runs of one model, and reweight to another with model=."
        )


def _marks(run: Run) -> np.ndarray:
    """A number for each draw, the same for equal draws."""
    values = [run.flat[name].reshape(run.size, -1)[:, :8] for name in sorted(run.flat)]
    bits = np.concatenate(values, axis=1, dtype=np.float32).view(np.uint32)
    return bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)


def _twins(runs: Sequence[Run]) -> np.ndarray:
    """For each run, the longest one whose draws it repeats, or itself. A repeat must not count twice."""
    twins, marks = np.arange(len(runs)), list(map(_marks, runs))
    ordered = list(map(np.sort, marks))

    def repeats(number: int, other: int) -> bool:
        if not runs[number].space.free:
            # Discrete draws coincide by chance, so there only the whole sequence tells.
            return np.array_equal(marks[number], marks[other])
        some = marks[number][:: max(1, runs[number].size // 200)]
        return bool(
            np.mean(ordered[other].take(np.searchsorted(ordered[other], some), mode="clip") == some) > 0.1
        )

    distinct: list[int] = []
    for number in sorted(range(len(runs)), key=lambda number: -runs[number].size):
        twins[number] = next((other for other in distinct if repeats(number, other)), number)
        distinct += [number] * int(twins[number] == number)
    return twins


class PooledDraws:
    """The draws of `runs` end to end. Densities here leave out `common`, the terms that every run has.

    `known` holds terms by id, at all the draws or at the first of them. None is evaluated twice.
    """

    def __init__(
        self, runs: Sequence[Run], memory: float, known: Mapping[str, np.ndarray] | None = None
    ) -> None:
        for number, run in enumerate(runs[1:], 1):
            _check_same_model(runs[0], run, number)
        self.runs, self.memory, self.known = tuple(runs), memory, dict(known or {})
        self.program = runs[0].program
        self.owner = np.repeat(np.arange(len(runs)), [run.size for run in runs])
        self.size = len(self.owner)
        self.draws = (
            runs[0].flat
            if len(runs) == 1
            else {name: np.concatenate([run.flat[name] for run in runs]) for name in runs[0].flat}
        )
        self.densities = [run.density for run in runs]
        self.common = density.shared(self.densities)
        self.batches = Batches([run.layout for run in runs])
        self.r_eff = np.array([1 / run.mixing.typical_time for run in runs])
        self.twins = _twins(runs) if len(runs) > 1 else np.zeros(1, int)
        log_density = np.stack([self._log_density(number) for number in range(len(runs))])
        self.own_log_density = log_density[self.owner, np.arange(self.size)]
        self.usable = np.isfinite(self.own_log_density)
        impossible = np.bincount(self.owner, ~self.usable) / np.bincount(self.owner)
        if impossible.max() > MOST_IMPOSSIBLE:
            raise BiseError(
                f"{impossible.max():.0%} of the draws of run {impossible.argmax()} are impossible under its "
                "own model and settings. Check both."
            )
        self.mixtures = self._mix(log_density)
        # Work on the quantities that the last request summarised, by mixture, for the next one to reuse.
        self.columns: dict[Mixture, tuple[Any, Any]] = {}

    def rows(self, number: int) -> np.ndarray:
        """Where a run's draws are."""
        return np.flatnonzero(self.owner == number)

    @cached_property
    def sampled(self) -> np.ndarray:
        """A few rows of each run, `(run, SAMPLED)`."""
        return np.stack(
            [
                self.rows(number)[np.linspace(0, run.size - 1, SAMPLED).astype(int)]
                for number, run in enumerate(self.runs)
            ]
        )

    @cached_property
    def differing(self) -> dict[str, list[Any]]:
        """The settings on which the runs disagree."""
        return settings.differing([run.settings for run in self.runs])

    def term_values(self, terms: Density) -> dict[str, np.ndarray]:
        """Some of the runs' own terms at every draw."""
        done = {name: len(self.known.get(name, ())) for name in terms}
        for start in set(done.values()) - {self.size}:
            rest = {name: value[start:] for name, value in self.draws.items()}
            found = density.term_values(
                {name: terms[name] for name in terms if done[name] == start}, rest, self.memory
            )
            self.known |= {name: np.r_[self.known.get(name, []), value] for name, value in found.items()}
        return {name: self.known[name] for name in terms}

    def _log_density(self, number: int) -> np.ndarray:
        run, own = self.runs[number], self.densities[number]
        if run.graph is None:
            values = np.full(self.size, -np.inf)
            values[self.rows(number)] = np.ravel(np.asarray(run.recording.proposal))
            return values
        terms = density.difference(own, self.common)
        values = density.add_up(terms, self.term_values(terms), own, (1, self.size)).log_density[0]
        return np.where(values < np.inf, values, -np.inf)

    def _mix(self, log_density: np.ndarray) -> list[Mixture]:
        distinct = np.unique(self.twins)
        apart = [number for number in distinct if self.runs[number].graph is None]
        groups = [(np.array([number]), np.zeros(1)) for number in apart]
        if len(scored := np.setdiff1d(distinct, apart)):
            groups += [
                (scored[members], guess)
                for members, guess in normalizers.connect(*self._part(log_density, scored)[1:])
            ]
        return [
            Mixture(runs, *self._part(log_density, runs), self.r_eff[runs], self.batches, guess)
            for runs, guess in sorted(groups, key=lambda group: group[0][0])
        ]

    def _part(self, log_density: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The usable rows of `runs`, those runs' densities there, and the rows' owners among `runs`."""
        index = np.flatnonzero(np.isin(self.owner, runs) & self.usable)
        whole = len(runs) == len(log_density) and len(index) == self.size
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

    def anchor(self, mixture: Mixture) -> tuple[float, np.ndarray]:
        """The first run's log constant on a mixture's scale, and its batch influence. NaN if unlinked."""
        home, position = self.place(0)
        if home is not mixture:
            return np.nan, np.full(self.batches.count, np.nan)
        return float(mixture.log_z[position]), mixture.log_z_error_terms[:, position]

    def __reduce__(self) -> tuple[Any, ...]:
        return PooledDraws, (self.runs, self.memory, self.known)
