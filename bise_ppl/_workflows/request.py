"""One request from start to finish: check it, analyse its targets, probe them, and label the result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from bise_ppl import _dask
from bise_ppl._errors import BiseError, unknown_name, warn_unreliable
from bise_ppl._model import settings
from bise_ppl._model.program import Program
from bise_ppl._pool.table import SAMPLED, Table
from bise_ppl._result.labels import Labels
from bise_ppl._workflows import assemble, groups, moment_match, probe, quantities, suggest, verdict
from bise_ppl._workflows.analysis import Analysis, Options
from bise_ppl._workflows.design import Change, Design
from bise_ppl._workflows.findings import Findings
from bise_ppl._workflows.targets import LARGEST_BLOCK, Block
from bise_ppl.core import estimators, summaries

Step = Callable[[Analysis, Findings], Iterator[int]]


def _on_worker(analysis: Analysis, step: Step, index: np.ndarray) -> Findings:
    findings = Findings(index)
    for _ in step(analysis, findings):
        pass
    return findings


def _check_options(options: Options) -> None:
    estimators.check_method(options.method)
    if not isinstance(options.seed, Integral) or options.seed < 0:
        raise BiseError(f"seed must be a whole number, 0 or more, not {settings.show(options.seed)}.")
    if not isinstance(options.probe, Integral) or options.probe < 0:
        raise BiseError(
            f"probe must be True, False or a number of gradients, not {settings.show(options.probe)}."
        )


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"


@dataclass
class Request:
    """What the public functions share. `base` is a change, or the name of an alternative."""

    table: Table
    design: Design
    options: Options
    var_names: str | Sequence[str] | None = None
    base: Any = None
    dims: Mapping[str, Sequence[str]] | None = None
    coords: Mapping[str, Any] | None = None
    progress_bar: bool = False
    workers: _dask.Workers | None = None

    def __post_init__(self) -> None:
        _check_options(self.options)
        self.remarks: list[str] = []
        self.analysis = Analysis(
            self.table, self.design, replace(self.options, groups=groups.check(self.options.groups))
        )
        self._check_size(0)
        first = self.analysis.targets.check()
        self._choose_sites(first)
        found = self.analysis.quantities(Block(np.zeros(1, int), first))
        self.shapes = shapes = {name: found.shape(name) for name in found.names}
        self._check_size(sum(map(math.prod, shapes.values())), first)
        self._check_baseline(shapes)
        shapes = {
            name: site.shape for name, site in first.sites.items() if site.kind not in ("param", "factor")
        } | shapes
        recording = self.table.runs[0].recording
        own = Labels(
            {}, {name: site.plates for name, site in first.sites.items()}, self.dims or {}, self.coords or {}
        )
        if all(axis.numeric for axis in self.design.axes):
            own.check(shapes)
        self.labels = Labels(
            {axis.dim: axis.labels for axis in self.design.axes},
            dims={**recording.dims, **own.dims},
            coords={**recording.coords, **own.coords},
        )

    def _choose_sites(self, first: Program) -> None:
        """Those that `var_names` picks, or all but the deterministic sites that cannot fit the budget."""
        if self.options.fn is not None:
            return
        known = list(dict.fromkeys([*first.quantities, *self.table.program.quantities]))
        names = quantities.chosen(known, self.var_names)
        room, left_out = self.table.memory / 2, []
        sites = {
            name: first.sites[name]
            for name in names
            if name in first.sites and first.sites[name].kind == "deterministic"
        }
        for name in sorted(sites, key=lambda name: math.prod(sites[name].shape)):
            # Its values, their sorted order, and a resample.
            size = (
                4
                * self.table.size
                * math.prod(sites[name].shape)
                * max(np.dtype(sites[name].dtype).itemsize, 4)
            )
            room -= size
            if room < 0:
                trouble = f"{name!r} needs {_gigabytes(size)} for all its draws, and the budget is {_gigabytes(self.table.memory)}"
                if self.var_names is not None:
                    raise BiseError(
                        f"The site {trouble}. Summarise a part with expect(), or raise Pool(runs, memory=)."
                    )
                left_out.append(name)
                self.remarks.append(f"{trouble}, so it is left out")
        if left_out or self.var_names is not None:
            self.analysis.options = replace(
                self.analysis.options, names=[name for name in names if name not in left_out]
            )

    def _check_size(self, elements: int, first: Program | None = None) -> None:
        table, wanted = self.table, self.analysis.options.groups
        draws = math.prod(self.analysis.resample_shape)
        statistics = len(summaries.STATISTICS) + len(summaries.SHIFTS) * (self.base is not None)
        each = 400 + 8 * (
            len(table.runs) * (SAMPLED + 2) + elements * statistics + table.size * ("weights" in wanted)
        )
        # One resample is the size of a run, which the user holds already.
        each += 4 * draws * elements * ("posterior" in wanted and self.design.size > 1)
        if first is not None and (more := [group for group in wanted if group in groups.OF_THE_MODEL[:3]]):
            each += draws * sum(
                value.size * value.dtype.itemsize for value in groups.model_graph(first, more).shapes.values()
            )
        if self.design.size * each > table.memory:
            raise BiseError(
                f"The result for {self.design.size:,} targets needs at least {_gigabytes(self.design.size * each)}, and the "
                f"budget is {_gigabytes(table.memory)}. Use a coarser grid, fewer var_names or fewer groups, or raise "
                "Pool(runs, memory=)."
            )

    def _check_baseline(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        given = self.options.baseline
        for name, value in (given if isinstance(given, dict) else dict.fromkeys(shapes, given)).items():
            if name not in shapes:
                raise unknown_name("site", name, shapes)
            try:
                if not np.isfinite(np.broadcast_to(value, shapes[name])).all():
                    raise ValueError
            except (TypeError, ValueError):
                raise BiseError(
                    f"The baseline for {name!r} must be finite numbers that fit its shape, {shapes[name]}."
                ) from None

    def _base_findings(self) -> Findings:
        base, axes = self.base, self.design.axes
        if isinstance(base, str):
            named = (
                dict(zip(axes[-1].labels, axes[-1].values, strict=True))
                if axes and axes[-1].kind == "alternative"
                else {}
            )
            if base not in named:
                raise unknown_name("alternative", base, map(str, named))
            change = named[base]
        else:
            change = Change.read(base, settings.names_of(self.table.runs[0].model))
        options = replace(self.analysis.options, groups=(), is_base=True)
        # In a grid, the base shares what is fixed. For one target, what is fixed is the change itself.
        design = Design(self.design.fixed.then(change) if axes else change)
        return Request(self.table, design, options, options.names).findings()

    def _apply(self, step: Step, findings: Findings, label: str, block: int | None = None) -> None:
        """Take `findings` through a step: on the workers if there are any and it comes in blocks, else here."""
        with tqdm(
            desc=label,
            total=len(findings.index),
            unit="target",
            delay=2,
            leave=False,
            disable=not self.progress_bar,
        ) as bar:
            if self.workers is None or block is None:
                for count in step(self.analysis, findings):
                    bar.update(count)
                return
            blocks = [
                (step, findings.index[start : start + block])
                for start in range(0, len(findings.index), block)
            ]
            for part in self.workers.map(_on_worker, self.analysis, blocks):
                findings.update(part)
                bar.update(len(part.index))

    def findings(self) -> Findings:
        """Everything about every target."""
        if self.base is not None:
            self.analysis.options = replace(self.analysis.options, base=self._base_findings())
        findings = Findings(np.arange(self.design.size))
        self._apply(Analysis.run, findings, "Reweighting", LARGEST_BLOCK)
        if all("invalid" in findings.faults.get(target, ()) for target in range(self.design.size)):
            raise BiseError(f"The target is invalid: {findings.faults[0]['invalid']}.")
        if self.options.probe:
            self._apply(probe.probe, findings, "Probing")
        if self.options.moment_match:
            self.move(findings, moment_match.candidates(findings))
        return findings

    def move(self, findings: Findings, targets: np.ndarray) -> None:
        """Try moment matching on some targets."""
        if len(targets):
            moved = Findings(targets)
            self._apply(moment_match.match, moved, "Moving draws", 4)
            moment_match.keep_better(findings, moved)

    def result(self, findings: Findings, remarks: Sequence[str] = ()) -> xr.DataTree:
        """The labelled result, with one warning if any of it is unreliable or there are `remarks`."""
        base, messages = self.analysis.options.base, []
        for remark in [*self.remarks, *remarks]:
            findings.note(findings.index, remark)
        if findings.faults:
            needy = suggest.needy(findings)
            best = np.array([suggest.best_target(self.table, findings, needy)] if len(needy) else [], int)
            messages.append(verdict.warning(self.design, findings, best))
        if base is not None and base.faults:
            reason = verdict.reason(base.faults[0])
            messages.append(f"The base target is unreliable, and so is every shift from it. {reason}")
        messages += [f"{remark[0].upper()}{remark[1:]}." for remark in remarks]
        if messages:
            warn_unreliable(" ".join(messages))
        labels = replace(self.labels, plates=findings.plates)
        return assemble.tree(self.analysis, findings, labels, self.shapes)
