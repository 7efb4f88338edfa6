"""Targets with mass to which no gradient leads: a spike in the prior, or a plateau in the likelihood."""

import warnings
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import bise_ppl as bise

SLAB, SPIKE, NOISE = 2.0, 1e-5, 0.5


def effects(y, spike_sd=SLAB, at=0.0):
    scale = jax.numpy.stack([spike_sd, SLAB])
    prior = dist.MixtureSameFamily(
        dist.Categorical(np.full(2, 0.5)), dist.Normal(np.expand_dims(at, -1), scale)
    )
    with numpyro.plate("effect", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", prior), NOISE), obs=y)


def spike(y, seed, at=0.0):
    """A run under the slab alone, the change to a spike, and the true mean and log evidence ratio."""
    y, shrink = np.array(y), SLAB**2 / (SLAB**2 + NOISE**2)
    x = np.random.default_rng(seed).normal(shrink * y, NOISE * shrink**0.5, (4, 1000, len(y)))
    odds = stats.norm.pdf(y, 0, NOISE) / stats.norm.pdf(y, 0, np.hypot(SLAB, NOISE))
    run = bise.Run.from_draws(effects, {"x": at + x}, {"y": at + y, "at": at})
    return run, {"spike_sd": SPIKE}, at + shrink * y / (1 + odds), np.log((1 + odds) / 2).sum()


def lapsing(prior_sd, lapse):
    x = numpyro.sample("x", dist.Normal(0.0, prior_sd))
    numpyro.sample("y", dist.Binomial(10, lapse + (1 - 2 * lapse) * jax.nn.sigmoid(x)), obs=7)


def plateau(source, change, seed):
    """The same for 7 successes in 10 trials, of which a part are guesses whatever the skill `x`."""
    x = np.linspace(-400, 400, 400_001)

    def joint(prior_sd, lapse):
        return stats.norm.pdf(x, 0, prior_sd) * stats.binom.pmf(
            7, 10, lapse + (1 - 2 * lapse) * special.expit(x)
        )

    old, new = joint(**source), joint(**source | change)
    draws = {"x": np.random.default_rng(seed).choice(x, (4, 750), p=old / old.sum())}
    run = bise.Run.from_draws(lapsing, draws, source)
    return run, change, x @ new / new.sum(), np.log(new.sum() / old.sum())


UNSOUND = {
    "a spike beside the draws' mean": partial(spike, [1.1]),
    "a spike at their mean": partial(spike, [0.0]),
    "a spike that is not at 0": partial(spike, [1.1], at=3.7),
    "a spike that matters for one effect of 20": partial(spike, [4.0] * 12 + [1.1] + [4.0] * 7),
    "a plateau that a wider prior opens": partial(
        plateau, {"prior_sd": 3.0, "lapse": 0.01}, {"prior_sd": 50.0}
    ),
    "a plateau that a lapse rate opens": partial(plateau, {"prior_sd": 50.0, "lapse": 1e-3}, {"lapse": 0.01}),
}
SOUND = {
    "a spike that the data rule out": partial(spike, [3.0]),
    "a wider prior and no plateau": partial(plateau, {"prior_sd": 3.0, "lapse": 1e-4}, {"prior_sd": 50.0}),
}


def counts(case, seeds=20, transport=False, **options):
    """For how many seeds the target is flagged, and for how many it passes and is wrong."""
    found = {"flagged": 0, "passed and wrong": 0}
    for seed in range(seeds):
        run, change, mean, evidence = case(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bise.UnreliableWarning)
            result = bise.reweight(run, change, seed=seed, transport=transport, **options)
        x, diagnostics = result["summary"]["x"], result["diagnostics"]
        errors = np.append(
            (x.sel(statistic="mean") - mean) / x.sel(statistic="mcse_mean"),
            (diagnostics["log_evidence_ratio"] - evidence) / (diagnostics["mcse_log_evidence_ratio"] + 1e-4),
        )
        found["flagged"] += not diagnostics["reliable"]
        found["passed and wrong"] += bool(diagnostics["reliable"] and np.abs(errors).max() > 4)
    return pd.Series(found)
