"""Every public call starts by making a `Request`, which checks the arguments that all calls share."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Self, overload

from bise_ppl._dask import Workers
from bise_ppl._engine import limits
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.ladder import Ladder, routes_for
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import PerTarget, R, Reader, VerdictOnly
from bise_ppl._errors import BiseError
from bise_ppl._faults import Fault
from bise_ppl._model.program import Program
from bise_ppl._model.settings import show
from bise_ppl._result.labels import Labels
from bise_ppl._routes.route import Route
from bise_ppl._routes.transport.chains import CHAINS
from bise_ppl._routes.transport.sampler import FEWEST_KEPT
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets import checks
from bise_ppl._targets.change import Change, as_dict, as_names
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.naming import Naming
from bise_ppl._targets.problem import Problem, Targets


@dataclass(frozen=True)
class Request:
    """The runs, targets and options of one call, once they have passed the checks.

    If the call takes a Dask `client`, use the request in a `with` block, which frees the workers' memory.

    Attributes
    ----------
    first
        The program of the first target at which the model can be traced without an error.
    labels
        The `dims` and `coords` that the user gave.
    """

    problem: Problem
    options: Options
    first: Program
    labels: Labels
    workers: Workers | None

    @classmethod
    def of(
        cls,
        pooled: PooledDraws,
        grid: Grid,
        options: Options,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, object] | None = None,
        fresh_draws: int = 0,
    ) -> "Request":
        """Refuse what is malformed or cannot fit the memory budget, with the cheapest checks first.

        `fresh_draws` is the number of draws that the call is sure to make, if the user chose that number.
        """
        labels = _given_labels(dims, coords)
        limits.check_result(pooled, grid.size, options)
        grid = grid.by_position(Naming.of(pooled, labels))
        if options.transport == "always":
            fresh_draws = max(fresh_draws, CHAINS * FEWEST_KEPT)
        limits.check_growth(pooled, grid, fresh_draws)
        limits.check_predictions(pooled, grid, options.predict or {})
        problem = Problem(pooled, pooled, grid, options.seed, options.predict)
        first = checks.first_program(problem, grid, fresh_draws=bool(options.transport))
        workers = None if options.client is None else Workers(options.client)
        # The options are sent to the workers inside the readers. A Dask client cannot be sent, so it is
        # removed from the options.
        return cls(problem, replace(options, client=None), first, labels, workers)

    @property
    def naming(self) -> Naming:
        """Turns names such as "theta[Ohio]" into positions, by the user's labels and the first run's."""
        return Naming.of(self.problem.origin, self.labels)

    @property
    def change(self) -> Change:
        """The first target's change, with positions where the user gave labels."""
        return self.problem.targets.change(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.workers is not None:
            self.workers.forget()

    def at(self, targets: Targets, problem: Problem | None = None) -> "Request":
        """The same request for other targets, over the draws of `problem` if that is given."""
        return replace(self, problem=replace(problem or self.problem, targets=targets))

    def on(self, pooled: PooledDraws) -> "Request":
        """The same request, served by a pool that has gained runs."""
        return replace(self, problem=replace(self.problem, pooled=pooled))

    def ladder(self, reader: Reader[R], routes: Sequence[Route] | None = None) -> Ladder[R]:
        """The ladder of `routes`, or of those that the options allow. A lone target stays in this process."""
        workers = self.workers if self.problem.targets.size > 1 else None
        routes = routes_for(self.options) if routes is None else routes
        return Ladder(self.problem, routes, reader, self.options.progress_bar, workers)

    @overload
    def climb(self) -> Findings[PerTarget[None]]: ...
    @overload
    def climb(self, reader: Reader[R], routes: Sequence[Route] | None = None) -> Findings[R]: ...
    def climb(self, reader: Reader | None = None, routes: Sequence[Route] | None = None) -> Findings:
        """Every target's verdict, with what `reader` reads from its sample."""
        return refuse_if_all_invalid(self.ladder(reader or VerdictOnly(), routes).climb())


def refuse_if_all_invalid(findings: Findings[R]) -> Findings[R]:
    """Raise if every target is invalid. If only some are, their verdicts say so, and nothing is raised."""
    invalid = [faults[Fault.INVALID] for faults in findings.faults.values() if Fault.INVALID in faults]
    if invalid and len(invalid) == len(findings.index):
        raise BiseError(f"The target is invalid: {invalid[0]}.")
    return findings


def _given_labels(dims: object, coords: object) -> Labels:
    dims = as_dict(dims, "dims", '{"theta": ["school"]}')
    coords = as_dict(coords, "coords", '{"school": ["A", "B"]}')
    for site, names in dims.items():
        as_names(names, f"dims[{site!r}]")
    for dim, labels in coords.items():
        if not isinstance(labels, Sized) or isinstance(labels, str):
            raise BiseError(f"coords[{dim!r}] must be a list of labels, not {show(labels)}.")
    return Labels(dims=dims, coords=coords)
