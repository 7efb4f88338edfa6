"""What `reweight`, `sweep` and `expect` read from each sample: summaries, shifts and groups of draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bise_ppl._engine import groups, quantities, summarize
from bise_ppl._engine.base import Base
from bise_ppl._engine.by_site import BySite
from bise_ppl._engine.evidence import Comparisons, compare
from bise_ppl._engine.options import Options
from bise_ppl._engine.precision import Precision
from bise_ppl._engine.quantities import Quantities
from bise_ppl._engine.reader import Reader, Reading
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._runs.labellings.count import may_have_labellings
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._targets import comparable
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import rules
from bise_ppl._verdict.probe import Probe
from bise_ppl.core.summaries import STATISTICS

_HEAVY_TAILED = STATISTICS.index("heavy_tailed")


@dataclass(frozen=True)
class Summaries:
    """The results of `reweight`, `sweep` or `expect` for some targets.

    `shifts` and Bayes factors need a base. `groups` are the result's groups that hold draws, by name.
    `plates` name each site's axes.
    """

    statistics: BySite
    shifts: BySite
    evidence: Comparisons
    groups: dict[str, BySite] = field(default_factory=dict)
    plates: dict[str, Sequence[str | None]] = field(default_factory=dict)

    def group(self, name: str) -> BySite:
        """One of `groups`, which is blank until it is filled."""
        return self.groups.setdefault(name, BySite(self.statistics.count))

    def put(self, rows: np.ndarray, other: "Summaries", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`."""
        self.statistics.put(rows, other.statistics, other_rows)
        self.shifts.put(rows, other.shifts, other_rows)
        self.evidence.put(rows, other.evidence, other_rows)
        for name in {**self.groups, **other.groups}:
            self.group(name).put(rows, other.group(name), other_rows)
        self.plates.update(other.plates)


@dataclass
class Summarizer(Reader[Summaries]):
    """The reader that summarises quantities. With a `base`, it also gives shifts and Bayes factors."""

    options: Options
    base: Base | None = None
    precision: Precision | None = None
    most_ess: float = 0.0
    # Blocks that share a program arrive one after another, so only the latest program's quantities are
    # cached.
    _last: tuple[Graph, Quantities] | None = field(default=None, init=False)

    reads_own_draws = True

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_last": None}

    def program(self, problem: Problem, block: Block) -> Program:
        """The program whose sites are the quantities of a block's targets."""
        return problem.forward(block.program).program

    def quantities(self, problem: Problem, block: Block) -> Quantities:
        """What to summarise for a block's targets."""
        program, fn = self.program(problem, block), self.options.fn
        if self._last is None or self._last[0] is not program.graph:
            if fn is None:
                wanted = quantities.of_sites(program, self.options.names)
            else:
                example, inputs = take(problem.draws, np.zeros(1, int)), block.take(slice(1)).inputs
                wanted = quantities.of_function(program, fn, example, problem.pooled.memory, inputs)
            self._last = program.graph, wanted
        return self._last[1]

    def values(self, sample: WeightedSample, draws: Draws) -> np.ndarray:
        """The quantities `(draw, element)` of a sample's one target, at any draws."""
        wanted = self.quantities(sample.problem, sample.block)
        count = len(next(iter(draws.values())))
        arrays = wanted.at(wanted.names, draws, sample.problem.pooled.memory, sample.block.inputs)
        return np.concatenate([value.reshape(count, -1) for value in arrays.values()], axis=1)

    def blank(self, count: int) -> Summaries:
        """The table for `count` targets that have no sample."""
        return Summaries(BySite(count), BySite(count), Comparisons.blank(count))

    def read(self, sample: WeightedSample) -> Reading[Summaries]:
        """The summaries of a sample's targets, with what their quantities add to the verdict."""
        index, options = sample.index, self.options
        program = self.program(sample.problem, sample.block)
        wanted = self.quantities(sample.problem, sample.block)
        results = self.blank(len(index))
        remarks: list[Failed | Note] = [Note(index, text) for text in wanted.notes]
        remarks += [Note(index, text) for text in sample.problem.forward(sample.block.program).notes]
        for name, site in program.sites.items():
            # A value that `fn` returns has no plates, even if it has the same name as a site.
            if options.fn is None or name not in wanted.names:
                results.plates[name] = site.plates
        remarks += self._compare(sample, results.evidence)
        if "weights" in options.groups and sample.own_draws:
            remarks.append(Note(index, groups.FRESH_DRAWS))

        tails = self._fill(sample, program, wanted, results)
        # The targets of one sample share a program, so their sites have the same sizes and none is padded.
        statistics, shortfall = results.statistics.padded(), None
        if self.precision is not None:
            shortfall = self.precision.shortfall(statistics, sample.weights.ess, self.most_ess)
        if options.fn is None:
            for name in tails:
                marks = statistics[name][:, _HEAVY_TAILED].reshape(len(index), -1)
                remarks.append(rules.judge_site(index, name, (marks == 1).any(axis=1)))
            return Reading(results, remarks, shortfall=shortfall)
        for name, tail in tails.items():
            means = statistics[name][:, STATISTICS.index("mean")]
            remarks += rules.judge_expectation(index, name, tail, means)
        return Reading(results, remarks, np.fmax.reduce(list(tails.values())) if tails else None, shortfall)

    def _compare(self, sample: WeightedSample, found: Comparisons) -> list[Note]:
        """Fill in how the targets' evidence compares with the base's and the first run's."""
        if self.options.evidence:
            return compare(sample, None if self.base is None else self.base.evidence, found)
        found.key[:] = comparable.keys_of(sample.block)
        # If a model may have equivalent modes, as a mixture does, the evidence ratio from the weights would
        # miss those that no draw visited. Setting `has_ratio` makes the result report NaN instead.
        found.has_ratio[:] = may_have_labellings(sample.block.program)
        return []

    def _fill(
        self, sample: WeightedSample, program: Program, wanted: Quantities, results: Summaries
    ) -> dict[str, np.ndarray]:
        """Fill in the statistics and groups. Returns each quantity's largest Pareto k, by target."""
        count, names = len(sample.index), wanted.filled().names
        tails = {name: np.full(count, np.nan) for name in names}
        # Probe the sites for heavy tails that lie beyond the draws. For a user's `fn`, the routes have
        # already done so.
        probe = Probe(self.options.probe, self.options.seed)
        unbounded = probe.sites_without_variance(sample, program, names) if self.options.fn is None else {}

        def add(part: WeightedSample, rows: np.ndarray, names: list[str]) -> None:
            if not names:
                return
            summary = summarize.summarize(
                part, program, replace(wanted, names=names), self.options, self.base
            )
            for name in unbounded.keys() & summary.statistics.keys():
                summary.statistics[name][:, _HEAVY_TAILED][unbounded[name][rows]] = 1
            results.statistics.fill(rows, summary.statistics)
            results.shifts.fill(rows, summary.shifts)
            for name, shapes in summary.pareto_k.items():
                tails[name][rows] = shapes.reshape(len(rows), -1).max(axis=1)

        # A quantity that depends on a traced setting has different values under each target, so it is
        # summarised one target at a time. The other quantities are summarised for all the targets at once.
        traced = sample.block.inputs.keys()
        varying = [name for name in names if wanted.graph.reads(("value", name)) & traced]
        add(sample, np.arange(count), [name for name in names if name not in varying])
        if varying or self.options.groups:
            for row in range(count):
                one, rows = sample.one(row), np.array([row])
                add(one, rows, varying)
                for group, arrays in groups.of_sample(one, wanted, self.options.groups).items():
                    results.group(group).fill(rows, arrays)
        return tails
