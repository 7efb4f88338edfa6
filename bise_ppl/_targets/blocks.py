"""A design's targets as programs, in blocks that are evaluated together.

Tracing a setting lets one compiled function serve a whole grid, but a model may branch on it, and
`isinstance(scale, float)` takes the other branch in silence. So the traced model is held against the concrete
one, and where they differ, or tracing fails, each target is traced at its own values.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bise_ppl._errors import BiseError, UnknownName, unknown_name
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import density, program, settings
from bise_ppl._model.density import Density, Draws, Values
from bise_ppl._model.program import ABSENT, KEY, Program
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._targets import inherit
from bise_ppl._targets.grid import Design

# Up to this many targets, tracing each is quicker than compiling for all and checking that.
FEW = 8
LARGEST_BLOCK = 128


@dataclass(frozen=True)
class Block:
    """Targets that share a program, with their values of its traced settings and their powers by site."""

    index: np.ndarray
    program: Program
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    powers: Mapping[str, np.ndarray] = field(default_factory=dict)

    def take(self, rows: np.ndarray | slice) -> "Block":
        """Some of the targets."""
        inputs, powers = (
            {name: row[rows] for name, row in each.items()} for each in (self.inputs, self.powers)
        )
        return Block(self.index[rows], self.program, inputs, powers)

    @property
    def density(self) -> Density:
        """The targets' log density."""
        return density.of(self.program.graph, self.powers)


@dataclass(frozen=True)
class Invalid:
    """Targets at which the model cannot run."""

    index: np.ndarray
    error: Exception


class Targets:
    """The targets of `design` over the draws of `table`. `seed` fixes any new latent values."""

    def __init__(self, pooled: PooledDraws, design: Design, seed: int) -> None:
        self.pooled, self.design, self.seed = pooled, design, seed
        self._programs: dict[tuple[int, ...], Program | Exception] = {}
        self._traced: dict[tuple[tuple[int, ...], ...], Program | None] = {}
        self._recent: dict[str, np.ndarray] = {}
        self._run_terms = {name: term for terms in pooled.densities for name, term in terms.items()}

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """The pool's draws, each with a random key of its own."""
        keys = np.random.default_rng(self.seed).integers(2**32, size=(self.pooled.size, 2), dtype=np.uint32)
        return {**self.pooled.draws, KEY: keys, ABSENT: np.zeros(self.pooled.size, bool)}

    def check(self) -> Program:
        """Refuse what is wrong with the request as a whole, and give the first program that runs."""
        design = self.design
        # Alternatives are the last axis, so the first few targets hold one of each.
        named = design.shape[-1] if design.axes and design.axes[-1].kind == "alternative" else 1
        for target in range(named):
            inherit.spec_of(self.pooled, design.change(target))
            self._check_spelling([target, design.size - named + target])
        order = [0, *np.random.default_rng(0).permutation(design.size)[:200]]
        found = next(
            (found for found in map(self.program, order) if isinstance(found, Program)), self.program(0)
        )
        if isinstance(found, Exception):
            advice = inherit.rows_left_behind(self.pooled, design.change(0))
            raise BiseError(f"The target is invalid: {program.explain(found)}.{advice}") from found
        return found

    def _check_spelling(self, ends: list[int]) -> None:
        idle = [
            inherit.idle_names(self.pooled, found)
            for found in map(self.program, set(ends))
            if isinstance(found, Program)
        ]
        if idle and all(idle):
            known = dict(settings.leaves(self.pooled.program.spec.settings))
            raise BiseError(
                f"{unknown_name('setting', idle[0][0], known)} This one changes nothing in the model."
            )

    def program(self, target: int) -> Program | Exception:
        """One target at its own concrete settings, or what its model raised."""
        positions = self.design.positions(np.array([target]))[0]
        key = tuple(at for axis, at in zip(self.design.axes, positions, strict=True) if axis.kind != "power")
        if key not in self._programs:
            if len(self._programs) > 2 * FEW:
                del self._programs[next(iter(self._programs))]
            try:
                self._programs[key] = inherit.program_of(self.pooled, self.design.change(target))
            except UnknownName:
                raise
            except Exception as error:
                self._programs[key] = error
        return self._programs[key]

    def one(self, target: int) -> Block | Invalid:
        """One target, untraced."""
        return next(self._blocks(np.array([target]), ()))

    def blocks(self, index: np.ndarray) -> Iterator[Block | Invalid]:
        """The targets `index`, in blocks small enough for the memory budget."""
        axes = self.design.axes
        numeric = [at for at, axis in enumerate(axes) if axis.kind == "setting" and axis.numeric]
        # Whole numbers are the likeliest to be shapes, so they are the first to be given up.
        for block in self._blocks(
            index, tuple(sorted(numeric, key=lambda at: axes[at].labels.dtype.kind == "f"))
        ):
            if isinstance(block, Invalid):
                yield block
                continue
            arrays = 12 + len(density.difference(block.density, self.pooled.common))
            size = int(np.clip(self.pooled.memory / 4 / (8 * arrays * self.pooled.size), 1, LARGEST_BLOCK))
            yield from (block.take(slice(start, start + size)) for start in range(0, len(block.index), size))

    def _blocks(self, index: np.ndarray, traced: tuple[int, ...]) -> Iterator[Block | Invalid]:
        axes = self.design.axes
        traced = traced if np.prod([len(axes[at].values) for at in traced]) > FEW else ()
        fixed = [at for at, axis in enumerate(axes) if at not in traced and axis.kind != "power"]
        groups: dict[tuple[int, ...], list[int]] = {}
        for target, key in zip(index.tolist(), self.design.positions(index)[:, fixed].tolist(), strict=True):
            groups.setdefault(tuple(key), []).append(target)
        for key, members in ((key, np.array(members)) for key, members in groups.items()):
            if traced and (traced, key) not in self._traced:
                self._traced[traced, key] = self._trace(members[0], traced)
            found = self._traced[traced, key] if traced else self.program(members[0])
            if found is None:
                yield from self._blocks(members, traced[1:])
            else:
                yield (
                    self._block(members, found, traced)
                    if isinstance(found, Program)
                    else Invalid(members, found)
                )

    def _block(self, index: np.ndarray, found: Program, traced: tuple[int, ...]) -> Block:
        axes, positions = self.design.axes, self.design.positions(index)
        inputs = {program.setting_input(axes[at].key): axes[at].labels[positions[:, at]] for at in traced}
        named = {
            name: np.full(len(index), power) for name, power in self.design.change(index[0]).powers.items()
        }
        named |= {
            axis.key: np.take(axis.values, positions[:, at])
            for at, axis in enumerate(axes)
            if axis.kind == "power"
        }
        powers: dict[str, np.ndarray] = {}
        for name, power in named.items():
            powers |= {site: powers.get(site, 1.0) * power for site in found.component(name)}
        return Block(index, found, inputs, powers)

    def _trace(self, member: int, traced: tuple[int, ...]) -> Program | None:
        """The program with the `traced` axes as inputs, if it agrees with the concrete one across them."""
        axes, position = self.design.axes, self.design.positions(np.array([member]))[0]
        examples = {axes[at].key: axes[at].labels[0].item() for at in traced}
        try:
            found = inherit.program_of(self.pooled, self.design.change(member), examples)
        except Exception:
            return None
        agreed = 0
        for fraction in (0, 1, 0.5, 0.25, 0.75):
            for at in traced:
                position[at] = np.argsort(axes[at].labels)[round(fraction * (len(axes[at].labels) - 1))]
            target = np.ravel_multi_index(tuple(position), self.design.shape)
            concrete = self.one(int(target))
            if not self._agree(self._block(np.array([target]), found, traced), concrete):
                return None
            agreed += isinstance(concrete, Block)
            if agreed == 3:
                break
        return found if agreed else None

    def _agree(self, traced: Block, concrete: Block | Invalid) -> bool:
        pooled = self.pooled
        draws = take(self.draws, pooled.sampled.ravel()[:: -(-len(pooled.runs) // 4)])
        own = traced.density
        if isinstance(concrete, Invalid):
            return not np.isfinite(self._sum(traced, density.difference(own, pooled.common), draws)).any()
        minus = density.shared([own, concrete.density])
        one, other = (
            self._sum(block, density.difference(block.density, minus), draws) for block in (traced, concrete)
        )
        graphs = traced.program.graph, concrete.program.graph
        keys = [key for key in graphs[1].keys("value") if graphs[0].ids.get(key) != graphs[1].ids[key]]
        if traced.program.sites != concrete.program.sites or not np.allclose(
            one, other, 1e-5, 1e-3, equal_nan=True
        ):
            return False
        for key in keys:
            few = take(draws, np.arange(4))
            one, other = (evaluate(graph, [key], few, pooled.memory, traced.inputs)[key] for graph in graphs)
            if not np.allclose(
                one, other, 1e-4, 1e-5 * np.nanmax(np.abs(other * 1.0), initial=0), equal_nan=True
            ):
                return False
        return True

    def _sum(self, block: Block, terms: Density, draws: Draws) -> np.ndarray:
        values = density.term_values(terms, draws, self.pooled.memory, block.inputs)
        return density.add_up(terms, values, block.density, (1, len(draws[KEY]))).log_density

    def evaluate(self, block: Block) -> Values:
        """The targets' log densities at the pool's draws, without the terms that all runs have."""
        pooled, own = self.pooled, block.density
        terms = density.difference(own, pooled.common)
        values = pooled.term_values(
            {name: self._run_terms[name] for name in terms.keys() & self._run_terms.keys()}
        )
        values |= {name: self._recent[name] for name in terms.keys() & self._recent.keys()}
        rest = {name: term for name, term in terms.items() if name not in values}
        values |= density.term_values(rest, self.draws, pooled.memory, block.inputs)
        self._recent = {name: value for name, value in values.items() if value.ndim == 1}
        return density.add_up(terms, values, own, (len(block.index), pooled.size))
