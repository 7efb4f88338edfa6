"""The paper's loop: each new run is placed by what the earlier ones showed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from bise_ppl import _dask
from bise_ppl._engine import suggest
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, refuses_loose_settings, unknown_name
from bise_ppl._model import settings as model_settings
from bise_ppl._model.program import Program, explain
from bise_ppl._routes import moment_match as matching
from bise_ppl._routes import refit
from bise_ppl._runs.pool import Pool, Runs, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._store import files
from bise_ppl._store.runs import storable_settings
from bise_ppl._targets.grid import Design
from bise_ppl.core import summaries
from bise_ppl.core.estimators import Method

# Moment matching is tried on this many targets first. If one fails, a run is needed whatever the rest do.
TRIALS = 4
MOST_FAILURES = 3


@dataclass
class _Explorer:
    pool: Pool
    request: Request
    max_runs: int
    moment_match: bool
    mcse: Mapping[str, float]
    fit: refit.Fit | None
    path: Path | None
    refitter: refit.Refitter
    # What went wrong with each refit that was left out, by its target.
    failures: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.moved = Findings(np.arange(self.request.design.size))

    @property
    def can_refit(self) -> bool:
        return len(self.pool) + len(self.failures) < self.max_runs and len(self.failures) < MOST_FAILURES

    def assess(self, *, final: bool) -> tuple[Findings, np.ndarray]:
        """The findings for the pool as it stands, and the targets that moment matching has just failed."""
        self.request = replace(self.request, pooled=self.pool.pooled)
        findings, failed = self.request.findings(), np.zeros(0, int)
        if self.moment_match:
            known = np.flatnonzero((self.moved.get("moment_matched") == 1) & self.moved.reliable)
            findings.update(self.moved, np.intersect1d(matching.candidates(findings), known))
            rest = matching.candidates(findings)
            first = rest if final else rest[suggest.spread(len(rest), TRIALS)]
            for targets in (first, np.setdiff1d(rest, first)):
                if not len(failed):
                    self.request.move(findings, targets)
                    self.moved.update(findings, targets[findings.reliable[targets]])
                    failed = targets[~findings.reliable[targets]]
        findings.fail(np.flatnonzero(findings.reliable & (self.shortfall(findings) > 1)), "imprecise")
        return findings, failed

    def shortfall(self, findings: Findings) -> np.ndarray:
        """How many times its effective size each target needs for the standard errors asked of it."""
        ratio = np.zeros(len(findings.index))
        for name in self.mcse.keys() & findings.groups.get("summary", {}).keys():
            errors = findings.get(name, "summary")[:, summaries.STATISTICS.index("mcse_mean")]
            ratio = np.fmax(ratio, np.fmax.reduce(errors.reshape(len(ratio), -1), axis=1) / self.mcse[name])
        return np.square(ratio)

    def next_target(self, findings: Findings, failed: np.ndarray) -> int | None:
        needy = np.setdiff1d(suggest.needy(findings), list(self.failures))
        if not len(needy):
            return None
        imprecise = np.array(["imprecise" in findings.faults[target] for target in needy])
        wanted = np.where(imprecise, 1.3 * (self.shortfall(findings) * findings.get("ess"))[needy], 0)
        return suggest.best_target(
            self.pool.pooled, findings, needy, np.maximum(wanted, suggest.GOAL), failed
        )

    def run_at(self, target: int, findings: Findings) -> Run:
        pooled, program = self.pool.pooled, self.request.analysis.targets.program(target)
        assert isinstance(program, Program)
        if self.fit is not None:
            return refit.fit_with(self.fit, program.spec)
        entropy = [self.request.options.seed, len(self.pool), len(self.failures)]
        seed = int(np.random.default_rng(entropy).integers(2**31))
        nearest = pooled.runs[suggest.nearest_run(pooled, findings.get("log_ratio", "sketch")[target])]
        task = (
            program.spec,
            refit.start_from(nearest, self.refitter.sampler.options["num_chains"], seed),
            seed,
        )
        if self.request.workers is None:
            return self.refitter.fit(*task)
        (made,) = self.request.workers.map(refit.Refitter.fit, self.refitter, [task])
        # The model came back as a copy, and the pool knows its own by identity.
        return Run(replace(made.recording, spec=replace(program.spec, params=made.recording.spec.params)))

    def extend(self, target: int, findings: Findings) -> bool:
        """Refit at a target. A run that fails or cannot be trusted is left out, and that is recorded."""
        try:
            run = self.run_at(target, findings)
            troubles = [*run.health.unconverged, *run.health.mismatched]
            pool = self.pool if troubles else self.pool.add(run)
        except Exception as error:
            troubles = [f"failed: {explain(error).replace('the model raised', 'it raised')}"]
        if troubles:
            self.failures[target] = " and ".join(troubles)
            return False
        self.pool = pool
        if self.path is not None:
            files.save(self.pool, self.path)
        return True

    def loop(self, bar: tqdm) -> Findings:
        findings, failed = self.assess(final=not self.can_refit)
        while self.can_refit and (target := self.next_target(findings, failed)) is not None:
            where = self.request.design.where(np.array([target]))
            bar.set_postfix_str(f"{len(findings.faults)} targets to go, fitting {where}")
            if self.extend(target, findings) or not self.can_refit:
                findings, failed = self.assess(final=not self.can_refit)
            bar.update()
        return findings

    def remarks(self) -> list[str]:
        where = self.request.design.where
        return [
            f"the refit at {where(np.array([target]))} was left out, as it {why}"
            for target, why in self.failures.items()
        ]


def _resumed(pool: Pool, path: Path) -> Pool:
    """`pool` with the runs that an earlier call saved to `path`."""
    own = dict(model_settings.leaves(pool[0].settings))
    saved = files.load(
        path, pool[0].model, settings={name: own[name] for name in storable_settings(pool[0])[1]}
    )
    mine = len(pool)
    if (
        not isinstance(saved, Pool)
        or len(saved) < mine
        or not all(
            model_settings.same(dict(one.draws), dict(other.draws))
            for one, other in zip(pool, saved, strict=False)
        )
    ):
        raise BiseError(
            f"{path} holds something other than an exploration from these runs. Give another path."
        )
    return pool.add(saved.runs[mine:]) if len(saved) > mine else pool


def _wanted_errors(mcse: Any, names: Sequence[str]) -> dict[str, float]:
    wanted = {} if mcse is None else dict(mcse) if isinstance(mcse, Mapping) else dict.fromkeys(names, mcse)
    for name, error in wanted.items():
        if name not in names:
            raise unknown_name("site", name, names)
        if not isinstance(error, Real) or not float(error) > 0:
            raise BiseError(f"mcse must be a positive number, or a dict of them by site, not {mcse!r}.")
    return wanted


@refuses_loose_settings
def explore(
    runs: Runs,
    grid: Mapping[str, Any],
    *,
    max_runs: int = 20,
    moment_match: bool = True,
    mcse: float | Mapping[str, float] | None = None,
    fit: refit.Fit | None = None,
    path: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    base: Mapping[str, Any] | None = None,
    method: Method = "normalized_balanced",
    baseline: Any = 0.0,
    probe: bool | int = True,
    seed: int = 0,
    var_names: str | Sequence[str] | None = None,
    groups: str | Sequence[str] = (),
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    client: Any = None,
) -> tuple[Pool, xr.DataTree]:
    """A sweep that adds the few refits that it needs to make every target reliable.

    A refit uses the kernel and options of the first run that came from an `MCMC`, or else NUTS, and starts
    from the nearest run's draws. One that raises an error or does not converge is left out, with a warning.
    After an interrupt, or when the budget ends, what is finished comes back with the rest marked.

    The parameters that are not listed here are those of `sweep`.

    Parameters
    ----------
    max_runs
        The most runs in all, counting those given and any refit that is left out.
    moment_match
        Whether to try moving the draws before paying for a run.
    mcse
        The largest standard error to accept for a mean: a number, or a dict of them by site.
    fit
        Your own way to refit. It takes a dict of all the settings, and returns an `MCMC` that has run, a
        `Run`, or a dict of draws.
    path
        A file to which the pool is saved after each run. A second call with the same runs resumes from it.

    Returns
    -------
    pool : Pool
        The given runs, then the new ones.
    result : xarray.DataTree
        As from `sweep`.

    Examples
    --------
    >>> pool, study = bise.explore(mcmc, {"tau_scale": [2.0, 5.0, 8.0]})
    >>> len(pool), bool(study["diagnostics"]["reliable"].all())
    (1, True)
    """
    if not isinstance(max_runs, Integral) or max_runs < 1:
        raise BiseError(
            f"max_runs counts all the runs, so it must be a whole number, 1 or more, not {max_runs!r}."
        )
    if fit is not None and not callable(fit):
        raise BiseError(f"fit must be a function of a dict of settings, not {model_settings.show(fit)}.")
    pool, file = as_pool(runs), None if path is None else Path(path).expanduser()
    design = Design.of((), grid, settings=settings)
    options = Options(method, baseline, groups=groups, probe=probe, seed=seed)
    traced = tuple(axis.key for axis in design.axes if axis.labels.dtype.kind == "f")
    refitter = refit.Refitter(refit.Sampler.like(pool.runs), traced, pool.pooled.program.graph.x64)
    with _dask.workers_of(client) as workers:
        request = Request(pool.pooled, design, options, var_names, base, dims, coords, progress_bar, workers)
        wanted = _wanted_errors(mcse, list(request.shapes))
        if file is not None and file.exists():
            pool = _resumed(pool, file)
        elif file is not None:
            files.save(pool, file)
        explorer = _Explorer(pool, request, max_runs, moment_match, wanted, fit, file, refitter)
        remarks = []
        try:
            with tqdm(desc="Exploring", unit="refit", leave=False, disable=not progress_bar) as bar:
                findings = explorer.loop(bar)
        except KeyboardInterrupt:
            if len(explorer.pool) == len(pool):
                raise
            remarks, explorer.moment_match = ["the exploration was interrupted"], False
            findings = explorer.assess(final=True)[0]
    remarks += explorer.remarks()
    if len(suggest.needy(findings)) and len(explorer.pool) + len(explorer.failures) >= max_runs:
        remarks.append(f"the budget of max_runs={max_runs} is spent")
    elif len(explorer.failures) >= MOST_FAILURES:
        remarks.append(f"after {MOST_FAILURES} such refits no more were tried: pass a better one as fit=")
    return explorer.pool, explorer.request.result(findings, remarks)
