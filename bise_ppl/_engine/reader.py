"""What `reweight` and its kin read from each weighted sample: summaries, shifts, and groups of draws."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bise_ppl._engine import groups, quantities, summarize
from bise_ppl._engine.base import Base
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._model.density import Draws
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Note, WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import rules


@dataclass
class Summarizer:
    """The ladder's reader for `options`. With a `base`, it also takes shifts and Bayes factors."""

    options: Options
    base: Base | None = None
    _last: tuple[Graph, Quantities] | None = field(default=None, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Summarizer, (self.options, self.base)

    def quantities(self, problem: Problem, block: Block) -> Quantities:
        """What to summarise for a block's targets."""
        program, fn = block.program, self.options.fn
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
        wanted, count = self.quantities(sample.problem, sample.block), len(next(iter(draws.values())))
        arrays = wanted.at(wanted.names, draws, sample.problem.pooled.memory, sample.block.inputs)
        return np.concatenate([value.reshape(count, -1) for value in arrays.values()], axis=1)

    def __call__(self, sample: WeightedSample, findings: Findings) -> None:
        block, wanted = sample.block, self.quantities(sample.problem, sample.block)
        findings.remark(Note(sample.index, text) for text in wanted.notes)
        findings.plates |= {
            name: site.plates
            for name, site in block.program.sites.items()
            if self.options.fn is None or name not in wanted.names
        }
        if self.base is not None:
            rows, diagnostics = findings.rows(sample.index), findings.diagnostics
            factor, error, note = self.base.log_bayes_factor(sample)
            diagnostics.log_bayes_factor[rows], diagnostics.mcse_log_bayes_factor[rows] = factor, error
            findings.remark([Note(sample.index, note)] if note else [])
        # A quantity that reads a traced setting has other values under each target.
        varying = [name for name in wanted.names if wanted.graph.reads(("value", name)) & block.inputs.keys()]
        shared = [name for name in wanted.names if name not in varying]
        self._summarize(sample, replace(wanted, names=shared), findings)
        if varying or self.options.groups:
            for row in range(len(sample.index)):
                one = sample.take(slice(row, row + 1))
                self._summarize(one, replace(wanted, names=varying), findings)
                for group, arrays in groups.of_sample(one, wanted, self.options.groups).items():
                    findings.put(one.index, group, arrays)
        if "weights" in self.options.groups and sample.route == MomentMatching.name:
            findings.remark([Note(sample.index, groups.MOVED_WEIGHTS)])

    def _summarize(self, sample: WeightedSample, wanted: Quantities, findings: Findings) -> None:
        wanted = wanted.filled()
        if not wanted.names:
            return
        index, rows = sample.index, findings.rows(sample.index)
        summary = summarize.summarize(sample, wanted, self.options, self.base)
        findings.put(index, "summary", summary.statistics)
        if self.base is not None:
            findings.put(index, "shift", summary.shifts)
        for name, shapes in summary.pareto_k.items():
            worst = shapes.reshape(len(index), -1).max(axis=1)
            if self.options.fn is None:
                findings.remark([rules.judge_site(index, name, worst)])
            else:
                findings.remark(rules.judge_expectation(index, name, worst, summary.statistics[name][:, 0]))
                findings.diagnostics.pareto_k[rows] = np.fmax(findings.diagnostics.pareto_k[rows], worst)
