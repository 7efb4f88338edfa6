"""One finished run: a model, its settings and its draws."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpyro.infer import MCMC, SVI
from numpyro.infer.svi import SVIRunResult, SVIState

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._model import density
from bise_ppl._model import program as programs
from bise_ppl._model import settings as model_settings
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model
from bise_ppl._model.space import Space
from bise_ppl._runs import precision
from bise_ppl._runs.adapters import draws as draws_adapter
from bise_ppl._runs.adapters import intake, labelled, prior
from bise_ppl._runs.adapters import mcmc as mcmc_adapter
from bise_ppl._runs.adapters import svi as svi_adapter
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl._runs.health import snapshot
from bise_ppl._runs.health.examine import examine
from bise_ppl._runs.health.symptoms import Health
from bise_ppl._thresholds import USUAL_DIVERGENCES
from bise_ppl.core import chains, repeats
from bise_ppl.core.batches import Layout

# Draws whose autocorrelation time is above this are taken to be still in the order of their chain. Shuffled
# draws have a time of 1, and its estimate has an error of about 0.1.
_IN_SEQUENCE = 1.5
_serial_numbers = itertools.count()


class Run:
    """Draws of a model's latent sites, with the settings at which they were made.

    Make one with a `from_` method. It keeps its own copy of the draws and the settings.

    Attributes
    ----------
    model
        The NumPyro model.
    settings
        The model's arguments by name, defaults included.
    draws
        The latent sites' draws, each `(chain, draw, ...)`. They are read-only.
    shape
        The number of chains, and of draws in each.
    source
        What made the draws, such as "NUTS".
    """

    def __init__(self, recording: Recording, program: Program | None = None) -> None:
        if not isinstance(recording, Recording):
            raise BiseError("Make a Run with Run.from_mcmc, from_svi, from_prior, from_arviz or from_draws.")
        self.program, draws = intake.admit(recording, program)
        self.recording = replace(recording, spec=self.program.spec, draws=draws, sampler_params=dict)
        self.model, self.settings = recording.spec.model, self.program.spec.settings
        self.source = recording.source
        self.shape: tuple[int, int] = next(iter(draws.values())).shape[:2]
        self.flat = {name: value.reshape(self.size, *value.shape[2:]) for name, value in draws.items()}
        self.space = Space(self.program)
        if recording.imported:
            self.space = precision.with_gradient(self.space, self.flat)
            self.program = self.space.program
        self.serial_number = next(_serial_numbers)
        # The graph of the density that the draws follow: the model's, or that of a proposal such as a guide.
        # It is None if that density is known only at these draws.
        self.graph: Graph | None = self.program.graph if recording.proposal is None else None
        if callable(recording.proposal):
            self.graph = Graph(recording.proposal, self.program.graph.inputs, self.program.graph.x64)
        # A callback in the model is called afresh at each evaluation, and may later return other values. So
        # the density of such a model is recorded now, for later comparison.
        self._snapshots = self._take_snapshots() if any(graph.opaque for graph in self._graphs) else None

    @classmethod
    def _imported(cls, recording: Recording, check: bool, max_divergences: float) -> "Run":
        run = cls(intake.with_options(recording, check, max_divergences))
        period = run.mixing.period
        if period > 1:
            raise BiseError(
                f"The draws seem to interleave {period} chains: each is most like the one {period} rows "
                f"before it. Give a frame a column chain=np.arange(len(frame)) % {period}, and turn flat "
                f"arrays into (chain, draw, ...) with x.reshape(-1, {period}, ...).swapaxes(0, 1)."
            )
        return run

    @classmethod
    def from_mcmc(
        cls, mcmc: MCMC, *, check: bool = True, max_divergences: float = USUAL_DIVERGENCES
    ) -> "Run":
        """The last run of a NumPyro `MCMC`, which is left as it is.

        Parameters
        ----------
        mcmc
            A `numpyro.infer.MCMC` that has run, with any kernel that samples its model's own posterior.
        check
            Whether the verdict tests that the draws are the model's.
        max_divergences
            The share of divergent transitions that you accept, in this run and in draws made from it.

        Examples
        --------
        >>> bise.Run.from_mcmc(mcmc).settings["tau_scale"]
        5.0
        """
        return cls(intake.with_options(mcmc_adapter.record(mcmc), check, max_divergences))

    @classmethod
    def from_draws(
        cls,
        model: Model,
        draws: object,
        settings: Mapping[str, object] | None = None,
        *,
        params: Mapping[str, object] | None = None,
        check: bool = True,
        max_divergences: float = USUAL_DIVERGENCES,
    ) -> "Run":
        """Posterior draws from any sampler.

        Parameters
        ----------
        model
            The NumPyro model whose posterior was drawn from.
        draws
            Each latent site's draws, `(chain, draw, ...)`. Or a pandas, Polars or Arrow table with
            columns such as `theta[1]` or `theta.1`, and columns for the chain and the draw. A key or a
            column such as `diverging` gives the divergences. Weighted draws are refused.
        settings
            The model's arguments by name. Defaults may be left out.
        params
            Values for the model's `param` sites, where they were not the initial ones.
        check
            Whether the verdict tests that the draws are the model's.
        max_divergences
            The share of divergent transitions that you accept, in this run and in draws made from it.

        Examples
        --------
        >>> draws = mcmc.get_samples(group_by_chain=True)
        >>> bise.Run.from_draws(eight_schools, draws, {"y": y, "sigma": sigma}).draws["mu"].shape
        (4, 1000)
        """
        recording = draws_adapter.record(intake.spec_of(model, settings, params), draws)
        return cls._imported(recording, check, max_divergences)

    @classmethod
    def from_arviz(
        cls,
        model: Model,
        data: object,
        settings: Mapping[str, object] | None = None,
        *,
        names: Mapping[str, str] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        params: Mapping[str, object] | None = None,
        check: bool = True,
        max_divergences: float = USUAL_DIVERGENCES,
    ) -> "Run":
        """Posterior draws that ArviZ holds, from NumPyro, PyMC or Stan, with their labels and divergences.

        Parameters
        ----------
        model
            A NumPyro model with the posterior that was drawn from.
        data
            A `DataTree`, an `InferenceData` or the path of a netCDF file, with a `posterior` group.
        settings
            The model's arguments by name. Defaults may be left out.
        names
            Maps a site of the model to its variable in `data`, where the two differ.
        dims
            Maps a site to its dims in `data`, in the order of the model's axes. It is needed only where
            neither the plates' names nor the dims' lengths give that order.
        params
            Values for the model's `param` sites, where they were not the initial ones.
        check
            Whether the verdict tests that the draws are the model's.
        max_divergences
            The share of divergent transitions that you accept, in this run and in draws made from it.

        Examples
        --------
        >>> import arviz as az
        >>> _ = az.from_numpyro(mcmc, log_likelihood=False).to_netcdf("fit.nc")
        >>> bise.Run.from_arviz(eight_schools, "fit.nc", {"y": y, "sigma": sigma}).draws["z"].shape
        (4, 1000, 8)
        """
        intake.check_mapping("names", names)
        intake.check_mapping("dims", dims)
        recording = labelled.record(intake.spec_of(model, settings, params), data, names or {}, dims or {})
        return cls._imported(recording, check, max_divergences)

    @classmethod
    def from_svi(
        cls,
        svi: SVI,
        result: SVIRunResult | SVIState | Mapping[str, object],
        settings: Mapping[str, object] | None = None,
        *,
        num_draws: int = 4000,
        seed: int = 0,
    ) -> "Run":
        """Draws from a fitted guide. The guide is their density, so reweighting also corrects it.

        Parameters
        ----------
        svi
            The `numpyro.infer.SVI`, with an automatic guide or a hand-written one.
        result
            What `svi.run` returned, or its state, or its params. The model keeps any params that it learned.
        settings
            The model's arguments by name. Defaults and the static arguments of `svi` may be left out. After
            a fit to subsamples, give the settings at which the model takes all the data.
        num_draws
            How many independent draws to make.
        seed
            The seed for those draws.

        Examples
        --------
        >>> import jax, numpyro
        >>> from numpyro.infer import SVI, Trace_ELBO, autoguide
        >>> guide = autoguide.AutoNormal(eight_schools)
        >>> svi = SVI(eight_schools, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        >>> fit = svi.run(jax.random.key(0), 1000, y, sigma, progress_bar=False)
        >>> bise.Run.from_svi(svi, fit, {"y": y, "sigma": sigma}).draws["z"].shape
        (1, 4000, 8)
        """
        return cls(svi_adapter.record(svi, result, settings, num_draws, seed))

    @classmethod
    def from_prior(
        cls,
        model: Model,
        settings: Mapping[str, object] | None = None,
        *,
        params: Mapping[str, object] | None = None,
        num_draws: int = 4000,
        seed: int = 0,
    ) -> "Run":
        """Draws from the prior. As a pool's first run, it makes `log_evidence_ratio` the log evidence itself.

        Parameters
        ----------
        model
            A NumPyro model with proper priors.
        settings
            The model's arguments by name, data included. Defaults may be left out.
        params
            Values for the model's `param` sites, where they are not the initial ones.
        num_draws
            How many independent draws to make.
        seed
            The seed for those draws.

        Examples
        --------
        >>> prior = bise.Run.from_prior(eight_schools, {"y": y, "sigma": sigma})
        >>> round(float(bise.reweight(prior)["diagnostics"]["log_evidence_ratio"]))
        -31
        """
        return cls(prior.record(intake.spec_of(model, settings, params), num_draws, seed))

    @property
    def size(self) -> int:
        """The number of draws in all chains."""
        return self.shape[0] * self.shape[1]

    # The cached properties below depend only on the run, so threads that compute one at once get equal
    # values.

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """The latent draws by site, `(chain, draw, ...)`.

        An element that its prior fixes has the fixed value here, whereas `flat` holds a placeholder for it.
        """
        draws = dict(self.recording.draws)
        keys = [("value", name) for name in draws if self.program.sites[name].fixed]
        for (_, name), values in evaluate(self.program.graph, keys, self.flat).items():
            draws[name] = values.reshape(draws[name].shape)
            draws[name].flags.writeable = False
        return draws

    @cached_property
    def density(self) -> density.Density:
        """The terms of the log density that the draws follow. It is empty if `graph` is None."""
        if self.recording.proposal is None:
            return self.program.density()
        return {} if self.graph is None else density.of(self.graph)

    def _mixing_in(self, order: np.ndarray | slice, find_period: bool = False) -> chains.Mixing:
        draws = {
            name: value[order].reshape(*self.shape, *value.shape[1:]) for name, value in self.flat.items()
        }
        # An angle drifts by whole turns, so the mixing of its sine and cosine is measured instead.
        angles = {name: np.sin(draws[name][..., None] + [0, np.pi / 2]) for name in self.program.angles}
        return chains.mixing((draws | angles).values(), find_period=find_period)

    @cached_property
    def _mixing_as_given(self) -> chains.Mixing:
        return self._mixing_in(slice(None), find_period=self.recording.imported)

    @cached_property
    def _distinct_chains(self) -> int:
        """The number of distinct chains. Chains with the same seed are copies, and count once."""
        by_chain = zip(*self.recording.draws.values(), strict=True)
        return len({b"".join(site.tobytes() for site in chain) for chain in by_chain})

    @cached_property
    def _repeats(self) -> repeats.Repeats | None:
        """The repeated draws that resampling has scattered through the run, if there are any.

        Discrete sites are ignored, since their values repeat even without resampling.
        """
        if not self.recording.imported or not self.space.free or self._distinct_chains < self.shape[0]:
            return None
        columns = np.concatenate([self.flat[name].reshape(self.size, -1) for name in self.space.free], axis=1)
        return repeats.find(columns, self._mixing_as_given.typical_time > _IN_SEQUENCE)

    @cached_property
    def mixing(self) -> chains.Mixing:
        """R-hat and autocorrelation times. Draws from a prior or a guide are taken to be independent."""
        if self.recording.proposal is not None:
            return chains.Mixing()
        given = self._mixing_as_given
        if self._repeats is None:
            return replace(given, typical_time=given.typical_time * self.shape[0] / self._distinct_chains)
        # The draws are reordered so that the copies of each are neighbours, which makes the copies show as
        # autocorrelation. The autocorrelation time is at least the factor by which the copies raise the
        # variance of a mean.
        together, least = self._mixing_in(self._repeats.order), self._repeats.inflation
        typical, longest = max(together.typical_time, least), max(together.longest_time, least)
        return replace(given, typical_time=typical, longest_time=longest)

    @cached_property
    def layout(self) -> Layout:
        """The chains and their autocorrelation time, which decide the batches for standard errors.

        If the draws are many short chains that never mix (`Recording.islands`), each chain is one batch.
        """
        coupled = self.recording.coupled or self._distinct_chains < self.shape[0]
        time = self.shape[1] if self.recording.islands else self.mixing.longest_time
        position = None if self._repeats is None else np.argsort(self._repeats.order)
        return Layout(*self.shape, time, coupled, position)

    @cached_property
    def health(self) -> Health:
        """Whether the chains have converged, and whether the draws are the model's."""
        return examine(self.recording, self.space, self.flat, self.mixing, self.layout, self._repeats)

    @property
    def _graphs(self) -> list[Graph]:
        """The model's graph, and then the proposal's graph if the run has a proposal."""
        return [graph for graph in dict.fromkeys([self.program.graph, self.graph]) if graph is not None]

    def _take_snapshots(self) -> list[snapshot.Snapshot]:
        return [snapshot.Snapshot.of(graph, self.flat) for graph in self._graphs]

    def check_unchanged(self) -> None:
        """Trace the model again, and refuse the run if the density has changed since the run was made."""
        then, name = self.program, model_settings.show(self.model)
        try:
            now = programs.trace(then.spec, then.latents, then.graph.x64).graph
        except Exception as error:
            raise snapshot.refusal(name, []) from error
        if snapshot.ids(now) != snapshot.ids(then.graph):
            self._snapshots = self._snapshots or self._take_snapshots()
            sites = self._snapshots[0].changed_sites(now, self.flat)
            if sites:
                raise snapshot.refusal(name, sites)

    def __getstate__(self) -> dict[str, object]:
        # Traced and compiled code cannot be sent to another process. A worker traces the model again, but
        # reuses the results of the health checks.
        self._snapshots = self._snapshots or self._take_snapshots()
        kept = ("recording", "health", "mixing", "layout", "_snapshots")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Run.__init__(self, state.pop("recording"))
        for before, graph in zip(state["_snapshots"], self._graphs, strict=True):
            sites = before.changed_sites(graph, self.flat)
            if sites:
                raise snapshot.refusal(model_settings.show(self.model), sites)
        vars(self).update(state)

    def __repr__(self) -> str:
        show = model_settings.show
        sites = ", ".join(f"{name}{list(value.shape[2:]) or ''}" for name, value in self.draws.items())
        settings = ", ".join(f"{name}={show(value)}" for name, value in self.settings.items())
        return (
            f"Run of {show(self.model)} ({self.source}): {self.shape[0]} × {self.shape[1]} draws\n"
            f"  latent sites: {sites}\n  settings: {settings or 'none'}"
        )
