"""The ladder as folds climb it. Its first rungs were taken for all of them at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.ladder import routes_for
from bise_ppl._engine.options import Options
from bise_ppl._faults import Faults
from bise_ppl._routes.integrate.route import Integration
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.weights import Weighing
from bise_ppl._runs.pooled import SAMPLED
from bise_ppl._sample import Failed, NoSample, Outcome, WeightedSample
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import Probe, ProbeResult

# The gradients that the probe spends on a fold: its fewest steps, with all its particles.
PROBE_BUDGET = 8192


class _FoldProbe(Probe):
    """A probe costs as much as a few percent of a fit, so it is kept for the samples that pass narrowly."""

    def look(self, sample: WeightedSample) -> ProbeResult:
        ample = (
            sample.weights.ess[0] > thresholds.AMPLE_ESS and sample.weights.pareto_k[0] < thresholds.FINITE_K
        )
        return ProbeResult(obstacle="its weights pass amply") if ample else super().look(sample)


@dataclass(frozen=True)
class _Weighed(Route):
    """The `faults` that each target is known to have at the whole's draws, which lean on `leading_run`."""

    faults: Sequence[Faults]
    leading_run: int

    name = Weighing.name
    label = Weighing.label
    task_size = 2**30

    def suits(self, faults: Faults) -> bool:
        return True

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        sketch = np.full((1, len(problem.pooled.runs), SAMPLED), np.nan)
        sketch[:, self.leading_run] = 0.0
        for index in prospects.index[:, None]:
            yield NoSample(
                index, tuple(Failed(index, *each) for each in self.faults[index[0]].items()), sketch
            )


def rungs(options: Options, faults: Sequence[Faults] | None, leading_run: int) -> list[Route]:
    """The routes for folds that have these `faults` so far, or that have not been weighed."""
    probe = (
        _FoldProbe(PROBE_BUDGET, options.seed)
        if options.probe is True
        else Probe(options.probe, options.seed)
    )
    first, *rest = (
        replace(route, probe=probe) for route in routes_for(options) if not isinstance(route, Integration)
    )
    return [first if faults is None else _Weighed(probe, faults, leading_run), *rest]
