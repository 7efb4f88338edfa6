"""What every source of draws hands to a `Run`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpyro.infer import MCMC

from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model.execute import Spec
from bise_ppl._thresholds import USUAL_DIVERGENCES
from bise_ppl._types import Arrays


@dataclass(frozen=True)
class LastState:
    """Where each chain ended, in unconstrained coordinates `(chain, ...)`, and the sampler's energy."""

    position: Mapping[str, np.ndarray]
    energy: np.ndarray
    gradient: Mapping[str, np.ndarray] | None


@dataclass(frozen=True)
class Recording:
    """Draws `(chain, draw, ...)` by site, and all that is known of how they were made.

    The draws are from the posterior of `spec` unless `proposal` gives another density, such as a prior or a
    guide. `proposal` is usually a function that JAX can trace, from one draw to outputs like those of
    `sites.outputs`, with at least one "term". If the density is known only at these draws, `proposal` is
    instead an array `(chain, draw)` of its logs.
    """

    spec: Spec
    draws: Mapping[str, np.ndarray]
    source: str
    proposal: Callable[[Arrays], Outputs] | np.ndarray | None = None
    # Which draws diverged, `(chain, draw)`, or None where the source does not say.
    diverging: np.ndarray | None = None
    last_state: LastState | None = None
    # Whether each chain's moves depend on the other chains, as those of an ensemble's walkers do.
    coupled: bool = False
    # Whether to test that the draws follow the model's posterior.
    check: bool = True
    # A function that finds the `param` values that the sampler used. It is called only if some `param` site
    # starts at a random value.
    sampler_params: Callable[[], Mapping[str, object]] = dict
    # Default labels for results, as `arviz.from_numpyro` takes them.
    dims: Mapping[str, list[str]] = field(default_factory=dict)
    coords: Mapping[str, np.ndarray] = field(default_factory=dict)
    # A copy of the `MCMC`, from which `explore` takes the kernel and its options.
    mcmc: MCMC | None = None
    # The share of divergences that the user accepts, in this run and in draws that are made from it.
    max_divergences: float = USUAL_DIVERGENCES
    # Whether the draws are many short chains that never mix with each other. The sampler that made them has
    # judged them already, so the usual health checks are skipped.
    islands: bool = False

    @property
    def imported(self) -> bool:
        """Whether the draws came as arrays or files, and so may have been rounded, reordered or resampled."""
        return self.source in ("draws", "ArviZ")
