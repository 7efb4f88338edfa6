"""What a route is: one way from runs to weighted samples, and one step of the ladder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bise_ppl._faults import Faults
from bise_ppl._sample import Outcome
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import Probe, ProbeResult


@dataclass(frozen=True)
class Prospects:
    """What the routes so far have found for the sorted targets `index`, and what is wanted of the next.

    Attributes
    ----------
    served_by
        The run that carries most of each target's weight.
    sketches
        `(target, run, draw)`: each target's log density ratio to each run, at a few of that run's draws. NaN
        for a target whose ratios could not be computed.
    goal
        The effective size that each target needs for the precision asked of it, or 0 if the usual will do.
    attempt
        How often these targets have come back for more draws. A route mixes it into its seeds.
    """

    index: np.ndarray
    faults: Sequence[Faults]
    ess: np.ndarray
    served_by: np.ndarray
    sketches: np.ndarray
    goal: np.ndarray
    attempt: int = 0

    def of(self, targets: np.ndarray) -> "Prospects":
        """The prospects of some of the targets."""
        rows = np.searchsorted(self.index, targets)
        return Prospects(
            self.index[rows],
            [self.faults[row] for row in rows],
            self.ess[rows],
            self.served_by[rows],
            self.sketches[rows],
            self.goal[rows],
            self.attempt,
        )


@dataclass(frozen=True)
class Route(ABC):
    """One way to get weighted samples. It holds only options, so that it can be sent to a worker."""

    probe: Probe

    # The route's name in `diagnostics["route"]`, and its label on a progress bar.
    name: ClassVar[str]
    label: ClassVar[str]
    # How many targets make a task worth sending to a worker.
    task_size: ClassVar[int] = 1
    # Whether this route's verdict replaces the verdict of earlier routes, even where it is no better.
    final: ClassVar[bool] = False
    # Whether each target is so costly that, when a refit is an option, a few targets are tried before the
    # rest.
    costly: ClassVar[bool] = False
    # Whether the route makes fresh draws, and so can make as many as `Prospects.goal` asks for.
    refines: ClassVar[bool] = False

    @abstractmethod
    def suits(self, faults: Faults) -> bool:
        """Whether to try a target that has these faults so far."""

    @abstractmethod
    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """Samples for the targets of `prospects`, with their faults. A route may skip targets."""

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """The targets in `index` that this route should try, and not leave to a later route."""
        return index

    def tasks(self, problem: Problem, index: np.ndarray) -> list[np.ndarray]:
        """Split the targets `index` into tasks that workers can do independently."""
        return [index[start : start + self.task_size] for start in range(0, len(index), self.task_size)]

    def reused_by(self) -> Sequence["Route"]:
        """The routes that may reweight this route's new runs for other targets. Empty if it makes no runs.

        If it is not empty, the ladder hands this route one target at a time from a set of neighbours. The
        route must then yield exactly one outcome, and a sample's `problem` has the pool that holds the new
        run.
        """
        return ()

    def review(self, problem: Problem, passed: Prospects) -> Iterator[tuple[np.ndarray, ProbeResult]]:
        """Probe the targets that `passed` the other rules. Only routes that put off their probe need this."""
        return iter(())
