"""One target's sample, for the calls that summarise no site."""

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.ladder import Ladder, routes_for
from bise_ppl._engine.options import Options
from bise_ppl._errors import BiseError
from bise_ppl._faults import Fault
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl._targets import checks
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem


def read_nothing(sample: WeightedSample, findings: Findings) -> None:
    """The reader for a lone target whose sample the caller takes from the findings."""


def prepare(pooled: PooledDraws, change: Change, options: Options) -> tuple[Problem, Program]:
    """The target `change` as a problem, and traced. One that is malformed is refused."""
    grid = Grid(change)
    problem = Problem(pooled, pooled, grid, options.seed)
    return problem, checks.first_program(problem, grid, fresh_draws=bool(options.transport))


def climb(problem: Problem, options: Options) -> Findings:
    """The verdict on the target, with its sample if any route made one."""
    findings = Ladder(problem, routes_for(options), read_nothing).climb()
    if Fault.INVALID in findings.faults.get(0, ()):
        raise BiseError(f"The target is invalid: {findings.faults[0][Fault.INVALID]}.")
    return findings
