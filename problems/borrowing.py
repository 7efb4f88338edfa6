"""Trials whose error rates are exact: that of Schmidli et al. (2014), table 2, and one normal estimate."""

from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from scipy import stats

import bise_ppl as bise

CONTROLS, TREATED, THRESHOLD = 20, 40, 0.975
PRIOR_SD = 3.0


def two_arms(control, treated):
    """The controls' prior stands for 20 historical patients."""
    control_rate = numpyro.sample("control_rate", dist.Beta(4.0, 16.0))
    treated_rate = numpyro.sample("treated_rate", dist.Beta(1.0, 1.0))
    numpyro.sample("control", dist.Binomial(CONTROLS, control_rate), obs=control)
    numpyro.sample("treated", dist.Binomial(TREATED, treated_rate), obs=treated)


def is_better(draw):
    return draw["treated_rate"] > draw["control_rate"]


def posteriors(control, treated):
    return stats.beta(4 + control, 16 + CONTROLS - control), stats.beta(1 + treated, 1 + TREATED - treated)


def pilot(control=4, treated=16, seed=0):
    """Exact draws for one outcome."""
    rng = np.random.default_rng(seed)
    rates = (np.float32(each.rvs((4, 1000), rng)) for each in posteriors(control, treated))
    draws = dict(zip(("control_rate", "treated_rate"), rates, strict=True))
    return bise.Run.from_draws(two_arms, draws, {"control": np.array(control), "treated": np.array(treated)})


@cache
def probabilities():
    """The posterior probability that the treated rate is the higher, `(control, treated)`.

    The integrand is a polynomial of degree 80, which Gauss-Legendre quadrature gives exactly.
    """
    nodes, weights = np.polynomial.legendre.leggauss(64)
    control, treated = posteriors(np.arange(CONTROLS + 1)[:, None, None], np.arange(TREATED + 1)[:, None])
    return (control.pdf((nodes + 1) / 2) * treated.sf((nodes + 1) / 2)) @ weights / 2


def exact_rate(control_rate, effect):
    control = stats.binom.pmf(np.arange(CONTROLS + 1), CONTROLS, control_rate)
    treated = stats.binom.pmf(np.arange(TREATED + 1), TREATED, control_rate + effect)
    return control @ (probabilities() > THRESHOLD) @ treated


def simulated(control_rates, effects, count, seed=0):
    """`count` outcomes for each true control rate and effect, as `datasets=` takes them."""
    rng, shape = np.random.default_rng(seed), (len(effects), len(control_rates), count)
    rates = np.reshape(control_rates, (-1, 1))
    outcomes = {
        "control": rng.binomial(CONTROLS, rates, shape),
        "treated": rng.binomial(TREATED, rates + np.reshape(effects, (-1, 1, 1)), shape),
    }
    coords = {"effect": effects, "true_rate": control_rates}
    dims = "effect", "true_rate", "replicate"
    return {name: xr.DataArray(values, coords, dims) for name, values in outcomes.items()}


def one_estimate(estimate):
    """A trial that reports one normal estimate. No two outcomes are equal, and each posterior is exact."""
    effect = numpyro.sample("effect", dist.Normal(0.0, PRIOR_SD))
    numpyro.sample("estimate", dist.Normal(effect, 1.0), obs=estimate)


def effect_posterior(estimate):
    shrinkage = PRIOR_SD**2 / (1 + PRIOR_SD**2)
    return stats.norm(shrinkage * np.asarray(estimate), np.sqrt(shrinkage))


def one_estimate_run(estimate=0.0, seed=0):
    draws = effect_posterior(estimate).rvs((4, 1000), np.random.default_rng(seed))
    return bise.Run.from_draws(
        one_estimate, {"effect": np.float32(draws)}, {"estimate": np.float32(estimate)}
    )


def is_positive(draw):
    return draw["effect"] > 0
