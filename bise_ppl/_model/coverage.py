"""Whether a target's support lies inside a run's. Reweighting cannot recover mass outside the run's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._model import supports
from bise_ppl._model.density import Draws
from bise_ppl._model.program import ABSENT, KEY, Program
from bise_ppl._model.resize import needs_fresh_draws

# A discrete value that a run never drew counts as outside the run's support if a target makes it this many
# times likelier. The factor is a judgement: a value that all of 4,000 draws missed may have had a probability
# of 1 in 4,000, and would then hold 2.5% of the target's mass.
_LIKELIER = 100
# A probability below this is treated as rounding error. It is about eight units in float32's last place.
_LEAST_CHANCE = 1e-6
# A bound in the likelihood is taken to truncate the posterior if the draws come within this many standard
# deviations of the bound. The value is a judgement: draws that pile up at a bound come far closer, and draws
# that a bound does not affect stay whole standard deviations away.
_TOUCHING = 0.5
# Two bounds that differ by less than this share of their size count as equal, because one bound may have been
# computed in float32 and the other in float64.
_ROUNDING = 1e-6
# If a site's bounds are large and close together, as dates can be, the tolerance `_ROUNDING` could span the
# whole support. So the tolerance is capped at this many standard deviations of the draws. A strip that narrow
# holds a similarly small share of the mass.
_NEGLIGIBLE = 1e-3


def _exceeds(has: np.ndarray, had: np.ndarray, slack: np.ndarray | float) -> np.ndarray:
    """For each target, whether its values `has` exceed the run's `had` anywhere by more than `slack`."""
    wider = has > had + slack
    return wider.reshape(len(wider), -1).any(axis=1)


@dataclass(frozen=True)
class _Comparison:
    """Compares the targets' supports with that of a run, whose draws obey the bounds in `bounds`.

    Each test returns a bool for each target, or a single bool that holds for all targets.
    """

    target: Program
    run: Program
    bounds: Graph
    draws: Draws
    memory: float
    settings: Mapping[str, np.ndarray]
    powers: Mapping[str, float | np.ndarray]

    def wider(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield a site's name, and which targets have a wider support there, for each test that applies."""
        for name in self.run.latents.keys() & set(self.target.named("latent")):
            if not supports.contains(self.run.sites[name].support, self.target.sites[name].support):
                yield name, np.array([True])
                continue
            for key, sign in ((("lower", name), -1), (("upper", name), 1)):
                if self._differs(key):
                    yield name, self._moves_out(key, sign)
            if self._differs(("possible", name)):
                yield name, self._likelier(name)
            if self._differs(("form", name)):
                yield name, np.array([True])
        held = self.run.site_powers() if self.bounds is self.run.graph else {}
        for key in self.bounds.keys("room below", "room above"):
            lifted = np.ravel(np.equal(self.powers.get(key[1], 1.0), 0))
            binds = held.get(key[1], 1.0) != 0 and not self.bounds.reads(key).isdisjoint(self.run.latents)
            if binds and (lifted.any() or self._differs(key)):
                yield key[1], self._roomier(key, lifted)

    def _reads_dropped(self, key: Key) -> bool:
        """Whether the run's bound `key` depends on a latent site that the target fixes or lacks.

        Under the target, that site's draws follow their prior alone. The prior reaches values that the bound
        kept out of the run.
        """
        kept = [name for name in self.target.named("latent") if not self.target.sites[name].fixed]
        free = {name for name in self.run.latents if not self.run.sites[name].fixed}
        return bool(self._source(key).reads(key) & free - {*kept, key[1]})

    def _moves_out(self, key: Key, sign: int) -> np.ndarray:
        """Which targets move a latent site's bound outwards. `sign` is -1 for a lower bound, else 1."""
        had, has = self._on_shared_values(key[1], *self._both(key))
        spread = np.min(np.std(self.draws[key[1]], axis=0, dtype=float), initial=np.inf)
        slack = np.minimum(_ROUNDING * np.abs(had), _NEGLIGIBLE * spread)
        return _exceeds(sign * has, sign * had, slack) | self._reads_dropped(key)

    def _source(self, key: Key) -> Graph:
        return self.bounds if key in self.bounds.ids else self.run.graph

    def _differs(self, key: Key) -> bool:
        ids = self._source(key).ids
        return key in ids and ids[key] != self.target.graph.ids.get(key)

    def _rows(self, graph: Graph, key: Key, settings: Mapping[str, np.ndarray]) -> np.ndarray:
        """An output at every draw, as `(target, draw, ...)`, or `(1, draw, ...)` if it reads no setting."""
        value = evaluate(graph, [key], self.draws, self.memory, settings)[key].astype(float)
        return value[None] if graph.reads(key).isdisjoint(settings) else value

    def _both(self, key: Key) -> tuple[np.ndarray, np.ndarray]:
        return self._rows(self._source(key), key, {}), self._rows(self.target.graph, key, self.settings)

    def _on_shared_values(self, name: str, had: np.ndarray, has: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Align a run's array `had` and a target's array `has` on the site's elements that both have."""
        shapes = self.run.sites[name].shape, self.target.sites[name].shape
        had, has = (
            np.expand_dims(side, tuple(range(2, 4 + len(shape) - side.ndim)))
            for side, shape in zip((had, has), shapes, strict=True)
        )
        plan = self.target.resized.get(name)
        for axis, source in enumerate(() if plan is None else plan.sources, 2):
            old: np.ndarray = source[source >= 0]
            if had.shape[axis] != 1:
                had = had.take(old, axis)
            has = has if has.shape[axis] == 1 else has.compress(source >= 0, axis)
        return had, has

    def _likelier(self, name: str) -> np.ndarray:
        """Which targets give real probability to a discrete value that the run (nearly) rules out."""
        key, site = ("possible", name), self.run.sites[name]
        had = self._rows(self._source(key), key, {})
        if key in self.target.graph.ids:
            has = self._rows(self.target.graph, key, self.settings)
        else:
            has = np.full((1, 1, had.shape[-1]), 1 / had.shape[-1])
        drawn = np.flip(self.draws[name], 1) if site.flipped else self.draws[name]
        wider = np.array([False])
        for value in range(min(had.shape[-1], has.shape[-1])):
            old, new = self._on_shared_values(name, had[..., value], has[..., value])
            seen = self._on_shared_values(name, (drawn == value)[None], has[..., value])[0].any(axis=1)
            rare = ~seen & (new.mean(axis=1) > np.maximum(_LIKELIER * old.mean(axis=1), _LEAST_CHANCE))
            rare = rare | ((old == 0) & (new > _LEAST_CHANCE)).any(axis=1)
            wider = wider | rare.reshape(len(rare), -1).any(axis=1)
        return wider

    def _roomier(self, key: Key, lifted: np.ndarray) -> np.ndarray:
        """Which targets loosen a bound that the data put on the latent sites, as `Uniform(0, theta)` does.

        `lifted` marks the targets that remove the bound altogether, by giving the data a power of 0.
        """
        had = self._rows(self.bounds, key, {})
        if not np.isfinite(had).all() or had.min() >= _TOUCHING * had.std():
            return np.array([False])
        if key not in self.target.graph.ids or self._reads_dropped(key):
            return np.array([True])
        return _exceeds(self._rows(self.target.graph, key, self.settings), had, 1e-4 * had.std()) | lifted


def widened(
    target: Program,
    run: Program,
    bounds: Graph,
    draws: Draws,
    memory: float,
    settings: Mapping[str, np.ndarray],
    powers: Mapping[str, float | np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """The sites at which some target's support is wider than the run's, each with a flag per target.

    `bounds` is the graph that gives the bounds which the run's draws obey. `settings` and `powers` hold a
    value for each target. `powers` are named as for `Program.density`.
    """
    flags: dict[str, np.ndarray] = {}
    for name, wider in _Comparison(
        target, run, bounds, draws, memory, settings, target.site_powers(powers)
    ).wider():
        flags[name] = flags.get(name, np.array([False])) | wider
    return {name: wider for name, wider in flags.items() if wider.any()}


def used_values(program: Program) -> dict[str, np.ndarray]:
    """For each `obs_mask` site with a constant mask, which of its latent values stand for missing data.

    The other latent values are placeholders at the observed positions, which the model does not use.
    """
    used, graph = {}, program.graph
    for key in graph.keys("used"):
        if graph.reads(key) <= {*program.latents, ABSENT, KEY}:
            # Every output of a `scan` is recorded as reading the draw, even a constant mask. So we evaluate
            # the mask at two made-up draws, and take it to be fixed if the results are equal.
            inputs = {name: graph.inputs[name].shape for name in {ABSENT, *graph.reads(key)}}
            draws = {name: np.stack([np.zeros(shape), np.ones(shape)]) for name, shape in inputs.items()}
            (mask, other), shape = evaluate(graph, [key], draws)[key], program.sites[key[1]].shape
            if np.array_equal(mask, other):
                used[key[1]] = np.broadcast_to(mask[(..., *[None] * (len(shape) - mask.ndim))], shape)
    return used


def check_masks(target: Program, run: Program) -> None:
    """Refuse a changed `obs_mask`. The placeholders for observed values have no proper distribution."""
    keys = sorted({*target.graph.keys("used"), *run.graph.keys("used")})
    changed = [key for key in keys if target.graph.ids.get(key) != run.graph.ids.get(key)]
    had, has = (used_values(run), used_values(target)) if changed else ({}, {})
    for name in (name for _, name in changed if name in had or name in has):
        if name not in had or name not in has or not np.array_equal(had[name], has[name]):
            site = name.removesuffix("_unobserved")
            raise needs_fresh_draws(f"the obs_mask of {site!r} differs from the runs'")
