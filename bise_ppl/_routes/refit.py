"""New runs for `explore`: by the user's own sampler or function, or by transport."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import infer

from bise_ppl._dask import Workers
from bise_ppl._errors import BiseError
from bise_ppl._faults import describe
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.settings import Settings
from bise_ppl._routes import placement
from bise_ppl._routes.transport.route import can_join, draw_at
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.pool import check_same_model
from bise_ppl._runs.pooled import PooledDraws, latent_shapes, take
from bise_ppl._runs.run import Run
from bise_ppl._targets.block import Invalid
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from bise_ppl._types import Arrays

Fit = Callable[[Settings], object]
# These kernels update every latent site. So they accept a starting value for each site, and the potential
# energy that they store is that of the whole model.
_MOVE_EVERY_SITE = (infer.HMC, infer.SA, infer.BarkerMH)
# The output of sampling some chains: their draws, their divergences, and the fields of their `LastState`.
_Chains = tuple[Arrays, jax.Array, tuple[Arrays, jax.Array, Arrays | None]]


@dataclass(frozen=True)
class Sampler:
    """A kernel and the options of its `MCMC`."""

    kernel: infer.mcmc.MCMCKernel
    options: Mapping[str, Any]

    @classmethod
    def like(cls, runs: tuple[Run, ...]) -> "Sampler":
        """The sampler of the first run that came from an `MCMC`, or else NUTS."""
        mcmc = next((run.recording.mcmc for run in runs if run.recording.mcmc is not None), None)
        if mcmc is None:
            options = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4, "chain_method": "sequential"}
            return cls(infer.NUTS(runs[0].model, target_accept_prob=0.9), options)
        names = ("num_warmup", "num_samples", "num_chains", "thinning", "chain_method")
        return cls(copy.deepcopy(mcmc.sampler), {name: getattr(mcmc, name) for name in names})

    def run(self, spec: Spec, key: jax.Array, start: Arrays | None, **options: object) -> infer.MCMC:
        """A finished `MCMC`. The kernel is copied, since running it changes it."""
        mcmc = infer.MCMC(copy.deepcopy(self.kernel), progress_bar=False, **{**self.options, **options})
        if start is not None and mcmc.num_chains == 1:
            start = jax.tree.map(lambda value: value[0], start)
        settings.call(
            lambda *args, **kwargs: mcmc.run(key, *args, init_params=start, **kwargs),
            spec.settings,
            spec.model,
        )
        return mcmc


def start_from(run: Run, chains: int, seed: int) -> dict[str, np.ndarray]:
    """Some of a run's draws in unconstrained space, one for each chain."""
    rows = np.random.default_rng(seed).choice(run.size, chains)
    points = np.nan_to_num(run.space.unconstrain(take(run.flat, rows), DEFAULT_MEMORY))
    return {name: points[:, own] for name, own in run.space.coordinates.items()}


@dataclass
class Refitter:
    """Fits a model at new values of the settings `traced`, compiling once if the model allows it.

    NumPyro compiles each fit anew, which for a small model takes a hundred times as long as the sampling.
    """

    sampler: Sampler
    traced: tuple[str, ...]
    x64: bool
    # Notes on how the refits were made, which are shown in the result.
    notes: list[str] = field(default_factory=list, init=False)
    _compiled: tuple[Settings, Callable[[jax.Array, Arrays, Settings], _Chains]] | None = field(
        default=None, init=False
    )

    def __reduce__(self) -> tuple[type["Refitter"], tuple[Sampler, tuple[str, ...], bool]]:
        return Refitter, (self.sampler, self.traced, self.x64)

    def fit(self, spec: Spec, nearest: Run, seed: int) -> Run:
        """A run at `spec`, whose chains begin at draws of the `nearest` run."""
        start = start_from(nearest, self.sampler.options["num_chains"], seed)
        takes_a_start = isinstance(self.sampler.kernel, _MOVE_EVERY_SITE)
        with enable_x64(self.x64):
            begin = jax.tree.map(jnp.asarray, start) if takes_a_start else None
            if takes_a_start and self.traced:
                # A model may raise any exception when its settings are JAX tracers. If it does, we fall back
                # to fitting it with concrete settings.
                with suppress(Exception):
                    run = Run(self._fit_traced(spec, start, seed))
                    # The run's energy check compares the traced model, which was sampled, with the model at
                    # concrete settings. The run is kept only if the two agree.
                    if not run.health.mismatched:
                        return run
                self.traced = ()
                self.notes.append("each refit was compiled anew, which is slower")
            made = Run.from_mcmc(self.sampler.run(spec, jax.random.key(seed), begin))
            # The copied kernel holds a copy of the model. The pool recognises its model by object identity,
            # so the original is put back.
            own_spec = replace(made.recording.spec, model=spec.model)
            return Run(replace(made.recording, spec=own_spec, mcmc=None))

    def _fit_traced(self, spec: Spec, start: Mapping[str, np.ndarray], seed: int) -> Recording:
        chains = self.sampler.options["num_chains"]
        together = chains if self.sampler.options["chain_method"] == "vectorized" else 1
        values = {name: settings.look_up(spec.settings, name) for name in self.traced}

        def given(values: Settings) -> Settings:
            assigned = spec.settings
            for name, value in values.items():
                assigned = settings.assign(assigned, name, value)
            return assigned

        def sample(key: jax.Array, start: Arrays, values: Settings) -> _Chains:
            options = {"num_chains": together, "chain_method": "vectorized" if together > 1 else "sequential"}
            mcmc = self.sampler.run(replace(spec, settings=given(values)), key, start, **options)
            state = mcmc.last_state
            last = state.z, state.potential_energy, getattr(state, "z_grad", None)
            last = last if together > 1 else jax.tree.map(lambda value: value[None], last)
            draws = mcmc.get_samples(group_by_chain=True)
            # Only Hamiltonian kernels have divergences. The SA kernel also has a field "diverging", but uses
            # it for rejected proposals.
            diverging = jnp.zeros((together, mcmc.num_samples // mcmc.thinning), bool)
            if isinstance(self.sampler.kernel, infer.HMC):
                diverging = mcmc.get_extra_fields(True)["diverging"]
            return {name: draws[name] for name in start}, diverging, last

        # The settings that are not traced are constants in the compiled sampler, so it must be compiled again
        # when any of them changes.
        fixed = dict(settings.leaves(given(dict.fromkeys(values, 0.0))))
        if self._compiled is None or not settings.same(self._compiled[0], fixed):
            self._compiled = fixed, jax.jit(sample)
        parts = [
            self._compiled[1](
                jax.random.fold_in(jax.random.key(seed), at),
                take(start, np.arange(at, at + together)),
                values,
            )
            for at in range(0, chains, together)
        ]
        draws, diverging, last = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        return Recording(
            spec, draws, type(self.sampler.kernel).__name__, diverging=diverging, last_state=LastState(*last)
        )


def _fit_with(fit: Fit, spec: Spec) -> Run:
    """A run from the user's own function, which returns an `MCMC`, a `Run` or a dict of draws."""
    made = fit(settings.snapshot(spec.settings))
    if isinstance(made, Mapping):
        return Run.from_draws(spec.model, made, spec.settings)
    if not isinstance(made, Run | infer.MCMC):
        raise BiseError(
            f"fit must return an MCMC that has run, a Run or a dict of draws, not {settings.show(made)}."
        )
    return made if isinstance(made, Run) else Run.from_mcmc(made)


def _transported(problem: Problem, target: int, seed: int) -> Run:
    """A run by transport, which compiles once for all targets that differ only in numbers."""
    made = draw_at(problem, target, seed, as_refit=True)
    if made.faults or made.run is None:
        raise BiseError(describe(made.faults))
    if not can_join(problem, target, made.run):
        raise BiseError("its latent sites are not the runs'")
    return made.run


@dataclass(frozen=True)
class Refits:
    """Makes new runs for a pool, by the user's `fit` if given, or else by the `refitter` or by transport."""

    refitter: Refitter
    fit: Fit | None
    transport: bool
    workers: Workers | None

    @classmethod
    def like(
        cls, pooled: PooledDraws, grid: Grid, fit: Fit | None, transport: bool, workers: Workers | None
    ) -> "Refits":
        """Refits that copy the runs' sampler, and compile it once for the grid's float-valued settings."""
        traced = tuple(
            axis.key for axis in grid.axes if axis.kind == "setting" and axis.labels.dtype.kind == "f"
        )
        return cls(
            Refitter(Sampler.like(pooled.runs), traced, pooled.program.graph.x64), fit, transport, workers
        )

    def _run(self, function: Callable[..., Run], spec: Spec, shared: object, *arguments: object) -> Run:
        """The run at `spec` that `function(shared, *arguments)` makes, on a worker if there are any."""
        if self.workers is None:
            return function(shared, *arguments)
        (made,) = self.workers.map(function, shared, [arguments])
        # The run from the worker holds a copy of the model. The pool recognises its model by object identity,
        # so the original is put back.
        return Run(replace(made.recording, spec=replace(spec, params=made.recording.spec.params)))

    def run_at(self, problem: Problem, target: int, sketch: np.ndarray | None, seed: int) -> Run:
        """A run at a target, which can join the problem's pool."""
        block, pooled = problem.one(target), problem.pooled
        if isinstance(block, Invalid):
            raise block.error
        spec = block.program.spec
        other_model = spec.model != pooled.runs[0].model
        # The user's kernel holds the runs' model, and can be given nothing but that model's arguments.
        beyond_arguments = settings.inline(spec.settings) or spec.priors or spec.powers or spec.row_weights
        if self.fit is not None:
            run = _fit_with(self.fit, spec)
        elif self.transport or other_model or beyond_arguments:
            return self._run(_transported, spec, problem, target, seed)
        else:
            nearest = pooled.runs[placement.nearest_run(pooled, sketch)]
            run = self._run(Refitter.fit, spec, self.refitter, spec, nearest, seed)
        if not other_model or latent_shapes(run) != latent_shapes(pooled.runs[0]):
            check_same_model([pooled.runs[0], run])
        return run
