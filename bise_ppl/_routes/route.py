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
        As for `NoSample`. They are NaN for a target that no run could be weighed for.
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
    """A route holds options alone, so it can be sent to a worker."""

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
        """Judged samples for the targets of `prospects`. One that it cannot serve may be passed over."""

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """The targets in `index` that this route should try, and not leave to a later route."""
        return index

    def tasks(self, problem: Problem, index: np.ndarray) -> list[np.ndarray]:
        """The targets `index` in parts that workers can do apart."""
        return [index[start : start + self.task_size] for start in range(0, len(index), self.task_size)]

    def reused_by(self) -> Sequence["Route"]:
        """The routes by which a run that this one makes may serve other targets. Most make no runs.

        If there are any, the ladder asks for one of several neighbours at a time. The route must then yield
        exactly one outcome, and a sample's `problem` has the pool that holds the new run.
        """
        return ()

    def review(self, problem: Problem, passed: Prospects) -> Iterator[tuple[np.ndarray, ProbeResult]]:
        """What the probe finds for the targets that `passed`, if that is left until all are weighed."""
        return iter(())
