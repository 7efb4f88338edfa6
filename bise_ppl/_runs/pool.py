"""`Pool`: several runs of one model, used as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpyro.infer import MCMC

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import settings
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run

# An MCMC, a Run, a Pool, or a list of them.
Runs = Any


def _as_runs(runs: Runs) -> list[Run]:
    if isinstance(runs, Run):
        return [runs]
    if isinstance(runs, MCMC):
        return [Run.from_mcmc(runs)]
    if isinstance(runs, Pool | Sequence | Iterator) and not isinstance(runs, str | bytes):
        return [run for item in runs for run in _as_runs(item)]
    raise BiseError(
        f"Expected an MCMC, a Run, a Pool or a list of them, not a {type(runs).__name__}. "
        "Open a saved file with load(path, model). Make a Run of other draws with "
        "Run.from_draws, Run.from_arviz or Run.from_svi."
    )


class Pool:
    """Runs of one model, with their normalising constants solved together.

    Every function that takes runs makes a pool of them. Make one yourself to do that work only once.

    Parameters
    ----------
    runs
        An `MCMC`, a `Run`, a `Pool`, or a list of them.
    memory
        The bytes that a request on this pool may use, beside the runs themselves. The default is 2e9.

    Examples
    --------
    >>> pool = bise.Pool([narrow, mcmc])
    >>> len(pool), pool[0].settings["tau_scale"]
    (2, 0.5)
    """

    def __init__(self, runs: Runs, *, memory: float | None = None) -> None:
        members = _as_runs(runs)
        if not members:
            raise BiseError("A pool needs at least one run.")
        if memory is None:
            memory = runs.memory if isinstance(runs, Pool) else DEFAULT_MEMORY
        if isinstance(memory, str) or not 1e6 <= memory < np.inf:
            raise BiseError(
                f"memory is a number of bytes, at least 1e6, such as 2e9. It cannot be {memory!r}."
            )
        self.pooled = PooledDraws(members, float(memory))

    @property
    def runs(self) -> tuple[Run, ...]:
        """The runs, in the order given."""
        return self.pooled.runs

    @property
    def memory(self) -> float:
        """The memory budget in bytes."""
        return self.pooled.memory

    @property
    def log_evidence_ratio(self) -> np.ndarray:
        """Each run's log normalising constant against the first run's. NaN where no overlap links the two."""
        places = map(self.pooled.place, range(len(self)))
        return np.array(
            [mixture.log_z[position] - self.pooled.anchor(mixture)[0] for mixture, position in places]
        )

    def add(self, runs: Runs) -> "Pool":
        """A new pool with more runs. The old runs are not evaluated on each other again."""
        pool = object.__new__(Pool)
        pool.pooled = PooledDraws([*self.runs, *_as_runs(runs)], self.memory, self.pooled.known)
        return pool

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __getitem__(self, number: int) -> Run:
        return self.runs[number]

    def __repr__(self) -> str:
        pooled = self.pooled
        count = "1 run" if len(self) == 1 else f"{len(self)} runs"
        lines = [f"Pool of {count} of {settings.show(self[0].model)}, {pooled.size} draws"]
        for number, run in enumerate(self.runs[:20]):
            parts = [f"{name}={settings.show(values[number])}" for name, values in pooled.differing.items()]
            parts.append(f"{run.shape[0]} × {run.shape[1]} ({run.source})")
            if pooled.twins[number] != number:
                parts.append(f"repeats the draws of run {pooled.twins[number]}")
            lines.append(f"  run {number}: {', '.join(parts)}")
        if len(self) > 20:
            lines.append("  ...")
        if len(pooled.mixtures) > 1:
            groups = ", ".join(str(mixture.runs.tolist()) for mixture in pooled.mixtures)
            lines.append(
                f"  No overlap links the groups {groups}. Each target uses the one that serves it best."
            )
        return "\n".join(lines)


def as_pool(runs: Runs) -> Pool:
    """`runs` as a pool, which it may be already."""
    return runs if isinstance(runs, Pool) else Pool(runs)
