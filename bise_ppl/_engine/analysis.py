"""The one path from targets to findings: evaluate, weigh, judge, summarise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bise_ppl._engine import groups, quantities, summarize
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program, explain
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._targets.blocks import LARGEST_BLOCK, Block, Invalid, Targets
from bise_ppl._targets.grid import Design
from bise_ppl._verdict import rules
from bise_ppl.core import summaries
from bise_ppl.core.mixture import Mixture, Reach, Weights


@dataclass
class Analysis:
    """One request. It can be sent to another process, which then traces and compiles for itself."""

    pooled: PooledDraws
    design: Design
    options: Options
    _draws: dict[Mixture, Draws] = field(default_factory=dict, init=False)
    _last: tuple[Program, Quantities] | None = field(default=None, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Analysis, (self.pooled, self.design, self.options)

    @cached_property
    def targets(self) -> Targets:
        """The design's targets."""
        return Targets(self.pooled, self.design, self.options.seed)

    @cached_property
    def resample_shape(self) -> tuple[int, int]:
        """The chains and draws of a resample: those of the longest run."""
        return max(self.pooled.runs, key=lambda run: run.size).shape

    def draws_of(self, mixture: Mixture) -> Draws:
        """The pool's draws in a mixture's order."""
        if mixture not in self._draws:
            self._draws[mixture] = take(self.targets.draws, mixture.index)
        return self._draws[mixture]

    def quantities(self, block: Block) -> Quantities:
        """What to summarise for a block's targets."""
        if self._last is None or self._last[0] is not block.program:
            if self.options.fn is None:
                found = quantities.of_sites(block.program, self.options.names)
            else:
                example, inputs = take(self.targets.draws, np.zeros(1, int)), block.take(slice(1)).inputs
                found = quantities.of_function(
                    block.program, self.options.fn, example, self.pooled.memory, inputs
                )
            self._last = block.program, found
        return self._last[1]

    def run(self, findings: Findings) -> Iterator[int]:
        """Fill in `findings` block by block, and yield the number of targets done in each."""
        for block in self.targets.blocks(findings.index):
            if isinstance(block, Invalid):
                findings.fail(block.index, "invalid", explain(block.error))
            else:
                for rows, weights in self.weigh(findings, block):
                    self.record(findings, block.take(rows), weights, self.draws_of(weights.mixture))
            yield len(block.index)

    def covers(self, block: Block) -> tuple[np.ndarray, str]:
        """Whether each run's support covers each target's, `(target, run)`, and where some do not."""
        rows = self.pooled.sampled.ravel()
        wider = rules.wider_sites(self.pooled, block, take(self.targets.draws, rows))
        covers = np.ones((len(block.index), len(wider)), bool)
        for column, sites in zip(covers.T, wider, strict=True):
            for targets in sites.values():
                column &= ~targets
        return covers, ", ".join(map(repr, sorted({site for sites in wider for site in sites})))

    def weigh(self, findings: Findings, block: Block) -> Iterator[tuple[np.ndarray, Weights]]:
        """The weights of a block's targets, in sets of rows that one mixture serves best."""
        pooled, index = self.pooled, block.index
        values = self.targets.evaluate(block)
        rules.judge_density(findings, block, values)
        log_target = values.log_density
        with np.errstate(invalid="ignore"):
            sketch = log_target[:, pooled.sampled] - pooled.own_log_density[pooled.sampled]
        findings.put(index, "sketch", {"log_ratio": sketch})
        covers, sites = self.covers(block)
        reaches = [Reach(mixture, log_target, covers) for mixture in pooled.mixtures]
        sizes = np.stack([np.where(reach.possible, reach.size(-reach.log_kappa), -1) for reach in reaches])
        findings.fail(index[~covers.any(axis=1)], "support", f"at {sites}")
        rules.judge_possible(findings, index, values, sizes.max(axis=0) >= 0)
        linkable = [pooled.runs[mixture.runs[0]].graph is not None for mixture in pooled.mixtures]
        findings.fail(index[(sizes[linkable] > rules.RIVAL_SIZE).sum(axis=0) > 1], "split")
        for number, reach in enumerate(reaches):
            rows = np.flatnonzero((sizes.argmax(axis=0) == number) & reach.possible)
            if len(rows):
                reach = (
                    reach if len(rows) == len(index) else Reach(reach.mixture, log_target[rows], covers[rows])
                )
                yield rows, Weights(reach, self.options.method)

    def record(self, findings: Findings, block: Block, weights: Weights, draws: Draws) -> None:
        """Judge and summarise targets under their `weights` on `draws`."""
        rules.judge_weights(findings, self.pooled, block.index, weights)
        self._diagnose(findings, block.index, weights)
        found = self.quantities(block)
        findings.plates |= {
            name: site.plates
            for name, site in block.program.sites.items()
            if self.options.fn is None or name not in found.names
        }
        varying = [
            name for name in found.names if not found.graph.reads(("value", name)).isdisjoint(block.inputs)
        ]
        self._summarize(
            findings, block, weights, draws, [name for name in found.names if name not in varying]
        )
        for row in range(len(block.index) if varying or self.options.groups else 0):
            one, own = block.take(slice(row, row + 1)), weights.take(slice(row, row + 1))
            self._summarize(findings, one, own, draws, varying)
            self._add_groups(findings, one, own, draws)

    def _diagnose(self, findings: Findings, index: np.ndarray, weights: Weights) -> None:
        pooled, mixture, base = self.pooled, weights.mixture, self.options.base
        home, position = pooled.place(mixture.runs[0])
        # Moved draws make a mixture of their own, whose scale is that of the run that they came from.
        log_evidence = weights.reach.log_evidence + home.log_z[position]
        error_terms = weights.evidence_error_terms + home.log_z_error_terms[:, position, None]
        anchor, log_z_error_terms = pooled.anchor(home)
        share = np.zeros((len(index), len(pooled.runs)))
        log_kappa = np.full_like(share, np.inf)
        log_kappa[:, mixture.runs], share[:, mixture.runs] = weights.reach.log_kappa, weights.share
        found = {
            "ess": weights.ess,
            "pareto_k": weights.pareto_k,
            "log_evidence_ratio": log_evidence - anchor,
            "mcse_log_evidence_ratio": weights.error(error_terms - log_z_error_terms[:, None]),
            "log_kappa": log_kappa[:, pooled.twins],
            "share": share,
        }
        if self.options.is_base:
            findings.put(
                index,
                "evidence",
                {"group": pooled.mixtures.index(home), "value": log_evidence, "influence": error_terms.T},
            )
        if base is not None and base.get("group", "evidence")[0] == pooled.mixtures.index(home):
            found["log_bayes_factor"] = log_evidence - base.get("value", "evidence")
            found["mcse_log_bayes_factor"] = weights.error(error_terms - base.get("influence", "evidence").T)
        findings.put(index, "diagnostics", found)
        if unused := sorted(set(pooled.twins.tolist()) - set(home.runs.tolist())):
            findings.note(index, f"no overlap links the runs {unused} to those in use, so they are unused")

    def _summarize(
        self, findings: Findings, block: Block, weights: Weights, draws: Draws, names: list[str]
    ) -> None:
        found = self.quantities(block)
        shapes = {name: found.shape(name) for name in names if math.prod(found.shape(name))}
        if not shapes:
            return
        found, rows = replace(found, names=list(shapes)), LARGEST_BLOCK if self.design.size > 1 else 1
        chunks = summarize.columns(self.pooled, weights.mixture, found, draws, block.inputs, rows)
        arrays = summarize.summarize(self.options, weights, chunks, shapes)
        for name, own_k in arrays.pop("own_k").items():
            worst = own_k.reshape(len(block.index), -1).max(axis=1)
            if self.options.fn is None:
                rules.note_heavy_site(findings, block.index, name, worst)
            else:
                rules.judge_expectation(findings, block.index, name, worst, arrays["summary"][name][:, 0])
        for group, by_site in arrays.items():
            findings.put(block.index, group, by_site)

    def _add_groups(self, findings: Findings, block: Block, weights: Weights, draws: Draws) -> None:
        wanted, index, shape = self.options.groups, block.index, self.resample_shape
        if "weights" in wanted:
            log_weight = np.full((1, self.pooled.size), -np.inf)
            with np.errstate(divide="ignore"):
                log_weight[0, weights.mixture.index] = np.log(weights.values[0])
            findings.put(index, "weights", {"log_weight": log_weight})
            if weights.mixture not in self.pooled.mixtures:
                findings.note(index, "the weights are for the moved draws, and do not apply to the runs' own")
        rng = np.random.default_rng([self.options.seed, 1])
        resample = take(draws, summaries.resample(weights.values[0], math.prod(shape), rng))
        found: dict[str, Any] = {}
        if "posterior" in wanted:
            own = self.quantities(block)
            found["posterior"] = own.at(own.names, resample, self.pooled.memory, block.inputs)
        if more := [group for group in wanted if group in groups.OF_THE_MODEL]:
            program = self.targets.program(index[0])
            assert isinstance(program, Program)
            found |= groups.of_the_model(program, more, resample, self.pooled.memory, rng)
        for group, arrays in found.items():
            front = (1,) if group == "observed_data" else (1, *shape)
            findings.put(
                index,
                group,
                {name: value.reshape((*front, *value.shape[1:])) for name, value in arrays.items()},
            )
