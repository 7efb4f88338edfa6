"""A request for summaries: which quantities, against which base, and under which labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bise_ppl._engine import assemble, limits, quantities, summarize
from bise_ppl._engine.base import Base
from bise_ppl._engine.evidence import Reference
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.precision import Precision
from bise_ppl._engine.request import Request
from bise_ppl._engine.summarizer import Summaries, Summarizer
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._faults import Fault
from bise_ppl._model.program import Program
from bise_ppl._result.labels import Labels
from bise_ppl._routes import placement
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import Failed, Note
from bise_ppl._targets import checks
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import as_names
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.naming import by_position
from bise_ppl._types import Shape
from bise_ppl._verdict import wording


@dataclass(frozen=True)
class Question:
    """A `request` for the summaries of a `grid`, with the `shapes` and `labels` of its quantities.

    `base_grid` holds the one target from which shifts are taken. `notes` concern every target.
    """

    request: Request
    grid: Grid
    base_grid: Grid | None
    shapes: Mapping[str, Shape]
    labels: Labels
    notes: Sequence[str]
    precision: Precision

    @classmethod
    def of(
        cls,
        request: Request,
        var_names: str | Sequence[str] | None = None,
        base: Mapping[str, object] | str | None = None,
    ) -> "Question":
        """Refuse quantities, labels or a base that do not fit the model or the memory budget."""
        problem, options = request.problem, request.options
        pooled, grid = problem.pooled, problem.targets
        assert isinstance(grid, Grid)
        if options.fn is not None and var_names is not None:
            raise BiseError("Give var_names or fn, not both. fn can return a dict of all that you want.")
        base_grid = None if base is None else grid.base(base, request.naming)
        if base_grid is not None:
            limits.check_growth(pooled, base_grid)
            base_problem = replace(problem, targets=base_grid)
            checks.first_program(base_problem, base_grid, fresh_draws=bool(options.transport))

        first, summarizer = Block(np.zeros(1, int), request.first), Summarizer(options)
        program = summarizer.program(problem, first)
        notes: list[str] = []
        if options.fn is None:
            # The runs' sites are valid names too, because a later target of the grid may have a site that the
            # first target lacks.
            others = pooled.program.quantities if options.predict is None else []
            if var_names is not None:
                labels = request.naming.labels
                var_names = [by_position(name, program, labels) for name in as_names(var_names, "var_names")]
            names, notes = _sites(pooled, program, others, var_names)
            options = replace(options, names=names)
        shapes = Summarizer(options).quantities(problem, first).shapes
        elements = sum(map(math.prod, shapes.values()))
        if options.fn is not None:
            limits.check_function(pooled, elements)
        limits.check_result(pooled, grid.size, options, elements, request.first, shifts=base is not None)
        options.check_baseline(shapes)
        precision = Precision.of(options, list(shapes))
        return cls(
            replace(request, options=options),
            grid,
            base_grid,
            shapes,
            _labels(request, grid, program, shapes),
            notes,
            precision,
        )

    def summarizer(self, base: Base | None = None) -> Summarizer:
        """The reader of this question's samples."""
        elements = sum(map(math.prod, self.shapes.values()))
        most_ess = limits.most_ess(self.request.problem.pooled, self.request.first, elements)
        return Summarizer(self.request.options, base, self.precision, most_ess)

    def on(self, pooled: PooledDraws) -> "Question":
        """The same question, served by a pool that has gained runs."""
        return replace(self, request=self.request.on(pooled))

    def with_options(self, **changes: object) -> "Question":
        """The same question, with some other options."""
        options = replace(self.request.options, **changes)  # type: ignore[arg-type]
        return replace(self, request=replace(self.request, options=options))

    def base(self) -> Base | None:
        """Find the base target's sample, and keep what shifts and Bayes factors need. None with no base."""
        if self.base_grid is None:
            return None
        question = self.with_options(groups=())
        reader, options = question.summarizer(), question.request.options
        findings = question.request.at(self.base_grid).climb(reader)
        faults, sample = findings.faults.get(0, {}), findings.sample
        reason = wording.reason(faults, findings.remedy(0))
        if sample is None:
            return Base(faults, reason, self.request.problem.pooled)
        wanted = reader.quantities(sample.problem, sample.block).filled()
        program = reader.program(sample.problem, sample.block)
        moments = summarize.base_moments(sample, program, wanted, options)
        evidence = Reference.of(sample) if options.evidence else None
        return Base(
            faults, reason, sample.problem.pooled, findings.results.statistics.padded(), moments, evidence
        )

    def findings(self, base: Base | None = None) -> Findings[Summaries]:
        """The verdicts and summaries of all the targets."""
        return self.request.climb(self.summarizer(base))

    def answer(self) -> xr.DataTree:
        """The labelled result, from start to finish."""
        base = self.base()
        return self.result(self.findings(base), base)

    def result(
        self, findings: Findings[Summaries], base: Base | None, remarks: Sequence[str] = ()
    ) -> xr.DataTree:
        """The labelled result, with one warning if any of it is unreliable or there are `remarks`."""
        remarks = list(remarks)
        for row in np.flatnonzero(findings.imprecise).tolist():
            miss = self.precision.miss(findings.results.statistics.of_row(row), findings.diagnostics.ess[row])
            if miss:
                findings.remark([Failed(findings.index[[row]], Fault.IMPRECISE, miss)])
        if findings.interrupted:
            remarks.append("transport was interrupted")
        findings.remark(Note(findings.index, text) for text in [*self.notes, *remarks])
        messages = self._complaints(findings)
        if base is not None and base.faults:
            messages.append(f"The base target is unreliable, and so is every shift from it. {base.reason}")
        if messages or remarks:
            warn_unreliable(" ".join([*messages, *map(wording.sentence, remarks)]))
        labels = replace(self.labels, plates=findings.results.plates)
        request = self.request
        tree = assemble.tree(request.problem, self.grid, request.options, findings, base, labels, self.shapes)
        tree.attrs.update(request.first.parts.attrs())
        return tree

    def _complaints(self, findings: Findings[Summaries]) -> list[str]:
        """The sentences of the warning about unreliable targets."""
        if not findings.faults:
            return []
        if not self.grid.axes:
            return [wording.warning(findings.faults[0], findings.remedy(0))]
        most_basic = min(findings.faults, key=lambda target: wording.rank(findings.faults[target]))
        messages = [wording.warning_for_many(self.grid, findings.faults, findings.remedy(most_basic))]
        mendable = placement.mendable(findings.faults)
        if len(mendable) and not self.request.options.transport:
            best = placement.best_target(self.request.problem.pooled, findings.prospects(mendable))
            messages.append(f"One more run would help most at {self.grid.where(np.array([best]))}.")
        return messages


def _sites(
    pooled: PooledDraws, program: Program, others: Sequence[str], var_names: str | Sequence[str] | None
) -> tuple[list[str] | None, list[str]]:
    """The sites to summarise, or None for all, and a note on each that is left out as too large for memory.

    A site that is too large is an error if `var_names` asks for it.
    """
    known = list(dict.fromkeys([*program.quantities, *others]))
    names = quantities.chosen(known, var_names)
    left_out = limits.too_large(pooled, program, names)
    if var_names is None and not left_out:
        return None, []
    if var_names is not None and left_out:
        name, why = next(iter(left_out.items()))
        raise BiseError(f"The site {name!r} {why}. Summarise a part with expect(), or {limits.RAISE_IT}.")
    notes = [f"{name!r} {why}, so it is left out" for name, why in left_out.items()]
    return [name for name in names if name not in left_out], notes


def _labels(request: Request, grid: Grid, program: Program, shapes: Mapping[str, Shape]) -> Labels:
    """The labels of a result: the grid's, the user's `dims` and `coords`, and those of the first run."""
    sites = {name: site for name, site in program.sites.items() if site.kind not in ("param", "factor")}
    # The labels are checked against the sites' shapes only if every axis of the grid is numeric. Along other
    # axes a site may change size, and labels are then applied wherever they fit.
    if all(axis.numeric for axis in grid.axes):
        plates = {name: site.plates for name, site in sites.items()}
        site_shapes = {name: site.shape for name, site in sites.items()}
        replace(request.labels, plates=plates).check({**site_shapes, **shapes})
    return replace(request.naming.labels, grid={axis.dim: axis.labels for axis in grid.axes})
