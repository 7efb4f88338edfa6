"""The public class `Pool`, and the checks that runs can be pooled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, Union

import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import settings
from bise_ppl._runs.adapters.intake import LARGEST_RUN
from bise_ppl._runs.pooled import PooledDraws, has_model_of, latent_shapes
from bise_ppl._runs.run import Run

Runs: TypeAlias = Union[MCMC, Run, "Pool", Iterable["Runs"]]


def _as_runs(runs: Runs) -> list[Run]:
    if isinstance(runs, Run):
        return [runs]
    if isinstance(runs, MCMC):
        return [Run.from_mcmc(runs)]
    if isinstance(runs, Pool | Sequence | Iterator) and not isinstance(runs, str | bytes):
        return [run for item in runs for run in _as_runs(item)]
    if isinstance(runs, xr.DataTree):
        raise BiseError(
            "Expected runs, not a result. Give this call the MCMC or Run and the same change, or make a Run "
            "at the change with update(). For another tool's draws, use Run.from_arviz."
        )
    raise BiseError(
        f"Expected an MCMC, a Run, a Pool or a list of them, not a {type(runs).__name__}. "
        "Open a saved file with load(path, model). Make a Run of other draws with "
        "Run.from_draws, Run.from_arviz or Run.from_svi."
    )


def _check_size(runs: Sequence[Run], memory: float) -> None:
    """Refuse a pool if the table of every run's density at every draw would not fit in memory."""
    size = 8 * len(runs) * sum(run.size for run in runs)
    if size > max(memory, LARGEST_RUN):
        raise BiseError(
            f"A pool of {len(runs):,} runs needs {size / 1e9:,.0f} GB for their densities at each other's "
            "draws. Pool fewer runs or shorter ones, or allow that with Pool(runs, memory=)."
        )


def check_same_model(runs: Sequence[Run]) -> None:
    """Refuse the runs unless they all have the first run's model."""
    had = latent_shapes(runs[0])
    for number, run in enumerate(runs):
        has = latent_shapes(run)
        if had != has:
            name = next(name for name in [*had, *has] if had.get(name) != has.get(name))
            one, other = (f"has shape {each[name]}" if name in each else "is absent" for each in (had, has))
            raise BiseError(
                f"Runs 0 and {number} are of different models: the latent site {name!r} {one} in run 0 "
                f"and {other} in run {number}. Pool only runs with the same latent sites."
            )
        if not has_model_of(run, runs[0]):
            raise BiseError(
                f"Runs 0 and {number} are of different models ({settings.show(runs[0].model)} and "
                f"{settings.show(run.model)}). Pool runs of one model, and reweight to another with model=."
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
        if np.shape(memory) or np.asarray(memory).dtype.kind not in "fiu" or not 1e6 <= memory < np.inf:
            raise BiseError(
                f"memory is a number of bytes, at least 1e6, such as 2e9. It cannot be {memory!r}."
            )
        _check_size(members, memory)
        check_same_model(members)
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
        """Each run's log normalising constant minus the first run's.

        It is NaN for a run whose posterior does not overlap the first run's, directly or through other runs.
        """
        log_z = np.concatenate([self.pooled.log_constant(number).value for number in range(len(self))])
        linked = [self.pooled.are_linked(0, number) for number in range(len(self))]
        return np.where(linked, log_z - log_z[0], np.nan)

    def add(self, runs: Runs) -> "Pool":
        """A new pool with more runs. The old runs' densities at each other's draws are reused."""
        more = _as_runs(runs)
        _check_size([*self.runs, *more], self.memory)
        check_same_model([*self.runs, *more])
        return pool_of(self.pooled.with_runs(more))

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __getitem__(self, number: int) -> Run:
        return self.runs[number]

    def __repr__(self) -> str:
        pooled = self.pooled
        count = "1 run" if len(self) == 1 else f"{len(self)} runs"
        lines = [f"Pool of {count} of {settings.show(self[0].model)}, {pooled.num_draws} draws"]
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


def pool_of(pooled: PooledDraws) -> Pool:
    """Wrap draws that are already pooled in a public `Pool`."""
    pool = object.__new__(Pool)
    pool.pooled = pooled
    return pool


def as_pool(runs: Runs) -> Pool:
    """`runs` as a pool for one request. It is refused if its model has changed since the runs were made."""
    pool = runs if isinstance(runs, Pool) else Pool(runs)
    # A bare MCMC needs no check here. Its model was traced just now, and the run's health check compares that
    # model with what was sampled.
    if not isinstance(runs, MCMC):
        # Targets use the first run's model. Only the oldest run of that model is checked, since a change that
        # came after any of its runs also came after the oldest.
        same_model = [run for run in pool if run.model == pool[0].model]
        min(same_model, key=lambda run: run.serial_number).check_unchanged()
    return pool
