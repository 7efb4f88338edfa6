"""Targets of any kind, and the `Problem` that pairs them with the draws to be reweighted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bise_ppl._errors import RequestError
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._model import density, shared_rows
from bise_ppl._model.density import Density, Values
from bise_ppl._model.program import ABSENT, KEY, Program
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run
from bise_ppl._targets import inherit, replicates
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change
from bise_ppl._targets.forward import model as forward
from bise_ppl._targets.forward.model import Forward
from bise_ppl._targets.interpolation import LEAST_WORK, Interpolant

T = TypeVar("T")

# At most this many targets are evaluated together, and fewer if the memory budget requires. The value is a
# judgement: smaller blocks pay more overhead, and larger ones have working arrays that outgrow the cache.
LARGEST_BLOCK = 128
# While a block is weighed, each target needs one float64 array as long as the draws for each term, and about
# this many more. Those hold its density, ratios and weights, their squares, and transposed copies.
_WORKING_ARRAYS = 12
# This many traced programs are cached. The probe comes back to a few targets, and each program is small.
_MOST_PROGRAMS = 16


class Ray(NamedTuple):
    """Targets that lie in one direction from the runs, nearest first.

    If the probe finds nothing at a far target, that holds for the nearer ones too. `steps` `(target, axis)`
    are their distances from the runs, in steps of the grid. Targets that are `exchangeable` have no order of
    their own, and the one with the lower effective size counts as the farther. A ray `between_runs` has runs
    on both sides of it.
    """

    targets: np.ndarray
    steps: np.ndarray
    exchangeable: bool = False
    between_runs: bool = False


class Targets(ABC):
    """Some targets, numbered from 0. A grid is one kind."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of targets."""

    @abstractmethod
    def change(self, target: int) -> Change:
        """How one target differs from the runs."""

    @abstractmethod
    def where(self, index: np.ndarray) -> str:
        """Where some targets are, in a few words, such as "scale >= 41.2"."""

    @property
    def first_equal(self) -> np.ndarray:
        """For each target, the first that is the same as it. Most kinds of targets have no repeats."""
        return np.arange(self.size)

    def model_key(self, target: int) -> Hashable:
        """A key that is equal for targets that differ at most in powers, and so can share one trace."""
        return target

    def blocks(self, problem: "Problem", index: np.ndarray) -> Iterator[Block | Invalid]:
        """The targets `index`, with as many together as can share a program."""
        return map(problem.one, index.tolist())

    def rays(self, index: np.ndarray, served_by: np.ndarray, runs: Sequence[Run]) -> Iterator[Ray]:
        """The targets `index` in rays, given the run that carries most of each one's weight."""
        return (Ray(np.array([target]), np.zeros((1, 1), int)) for target in index)

    def neighbourhoods(self, index: np.ndarray) -> list[np.ndarray]:
        """`index` in sets whose targets are so alike that a run at one may serve others."""
        return list(index[:, None])


@dataclass
class Cache:
    """All that a `Problem` remembers. None of it changes an answer, and none of it is sent to a worker."""

    # For the last few targets, this holds the traced program or the error that tracing raised. The keys come
    # from `Targets.model_key`.
    programs: dict[Hashable, Program | Exception] = field(default_factory=dict)
    # These programs each serve a whole block of targets. Each subclass of `Targets` chooses its own keys.
    traced: dict[Hashable, Program | None] = field(default_factory=dict)
    # These are the values, at every draw, of the last block's terms that depend on no traced setting. They
    # are kept because the next block often has the same terms.
    terms: dict[str, np.ndarray] = field(default_factory=dict)
    # These interpolate the last block's costly log density terms over the settings that vary between
    # its targets, so that those terms need not be evaluated in full at every target.
    interpolants: dict[str, Interpolant] = field(default_factory=dict)
    # These are the pool's draws with their random keys, as `Problem.draws` returns them.
    draws: dict[str, np.ndarray] = field(default_factory=dict)
    # For the last few programs, this holds the model run forward for predictions.
    forward: dict[Graph, Forward] = field(default_factory=dict)
    _latest: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)

    def latest(self, name: str, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives. Under each `name`, only the value for the most recent `key` is kept."""
        if name not in self._latest or self._latest[name][0] != key:
            self._latest[name] = key, make()
        return self._latest[name][1]


@dataclass(frozen=True, eq=False)
class Problem:
    """`targets` over the draws of `pooled`. `seed` fixes new latent values and the noise of `predict`.

    Targets inherit what they leave out from `origin`, the runs that the user gave, even after `pooled` has
    gained others. A problem can be sent to another process, which then traces and compiles for itself.
    """

    origin: PooledDraws
    pooled: PooledDraws
    targets: Targets
    seed: int
    predict: Mapping[str, object] | None = None
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    def __reduce__(self) -> tuple[type["Problem"], tuple[object, ...]]:
        return Problem, (self.origin, self.pooled, self.targets, self.seed, self.predict)

    @property
    def holds_origin(self) -> bool:
        """Whether the pool begins with the user's runs. It does not if its runs have other latent sites."""
        return self.pooled.runs[0] is self.origin.runs[0]

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The pool's draws, each with a random key of its own."""
        if not self.cache.draws:
            count = self.pooled.num_draws
            keys = np.random.default_rng(self.seed).integers(2**32, size=(count, 2), dtype=np.uint32)
            self.cache.draws = {**self.pooled.draws, KEY: keys, ABSENT: np.zeros(count, bool)}
        return self.cache.draws

    def trace(self, change: Change, traced: Mapping[str, object] | None = None) -> Program:
        """A change traced for the pool's draws. What the model raises passes through."""
        return inherit.program_of(self.origin, self.pooled.program, change, traced)

    def forward(self, program: Program) -> Forward:
        """A target's model run forward at `predict`. Its sites are the target's quantities."""
        known = self.cache.forward
        if program.graph not in known:
            if len(known) >= _MOST_PROGRAMS:
                del known[next(iter(known))]
            known[program.graph] = forward.run(program, self.predict)
        return known[program.graph]

    def one(self, target: int) -> Block | Invalid:
        """A block of one target, traced with its settings as constants, or `Invalid` if the model fails."""
        key, change = self.targets.model_key(target), self.targets.change(target)
        index = np.array([target])
        if key not in self.cache.programs:
            if len(self.cache.programs) >= _MOST_PROGRAMS:
                del self.cache.programs[next(iter(self.cache.programs))]
            try:
                self.cache.programs[key] = self.trace(change)
            except RequestError:
                raise
            except Exception as error:
                self.cache.programs[key] = error
        program = self.cache.programs[key]
        if isinstance(program, Exception):
            return Invalid(index, program)
        spec = replace(program.spec, powers={**program.spec.powers, **change.powers})
        return Block(index, replace(program, spec=spec))

    def blocks(self, index: np.ndarray) -> Iterator[Block | Invalid]:
        """The targets `index`, in blocks small enough for the memory budget."""
        for block in self.targets.blocks(self, index):
            if isinstance(block, Invalid):
                yield block
                continue
            arrays = _WORKING_ARRAYS + len(density.difference(block.density, self.pooled.common))
            room = self.pooled.memory / 4 / (8 * arrays * self.pooled.num_draws)
            most = int(np.clip(room, 1, LARGEST_BLOCK))
            yield from (block.take(slice(start, start + most)) for start in range(0, len(block.index), most))

    def _interpolated(self, block: Block, terms: Density) -> dict[str, np.ndarray]:
        """The interpolated values of the costly `terms` that are smooth in the traced settings."""
        values = {}
        for name, term in terms.items():
            varies = term.graph.reads(term.key) & block.smooth_ranges.keys()
            if varies and term.graph.slice((term.key,)).work >= LEAST_WORK:
                if name not in self.cache.interpolants:
                    # A grid's blocks come one program after another, so the interpolants of an earlier
                    # program will not be needed again, and are dropped.
                    self.cache.interpolants = {
                        key: each for key, each in self.cache.interpolants.items() if key in terms
                    }
                    self.cache.interpolants[name] = Interpolant(
                        term, block.smooth_ranges, self.draws, self.pooled.memory
                    )
                values[name] = self.cache.interpolants[name].at(block.inputs)
        return {name: value for name, value in values.items() if value is not None}

    def without_shared_rows(self, block: Block) -> tuple[Density, Density]:
        """The block's density and the runs' common terms, less the rows of data that are equal in both."""
        own, common = block.density, self.pooled.common
        if block.inputs or block.powers:
            return own, common
        key = tuple((name, float(term.power)) for name, term in own.items())
        return self.cache.latest(
            "shared rows", key, lambda: shared_rows.cancel(own, common, self.pooled.memory)
        )

    def evaluate(self, block: Block) -> Values:
        """The targets' log densities at the pool's draws, without the terms that all runs have."""
        pooled = self.pooled
        own, common = self.without_shared_rows(block)
        terms = density.difference(own, common)
        # Each term's values come from the cheapest source that has them. In order, those are the runs, the
        # last block, an interpolant, and an evaluation of the model.
        values = pooled.term_values({name: pooled.terms[name] for name in terms.keys() & pooled.terms.keys()})
        values |= {name: self.cache.terms[name] for name in terms.keys() & self.cache.terms.keys()}
        values |= self._interpolated(
            block, {name: term for name, term in terms.items() if name not in values}
        )
        rest = {name: term for name, term in terms.items() if name not in values}
        values |= density.term_values(rest, self.draws, pooled.memory, block.inputs)
        self.cache.terms = {name: value for name, value in values.items() if value.ndim == 1}
        total = density.add_up(terms, values, own, (len(block.index), pooled.num_draws))
        if block.extra_weights:
            added = block.weighted_rows()
            with np.errstate(invalid="ignore"):
                total.log_density += (
                    replicates.weighted_change(block, self.draws, pooled.memory) if added is None else added
                )
        return total
