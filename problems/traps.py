"""Kinds of target whose draws look sound while they miss something, with their exact answers.

Each kind takes a random generator and whether to set its trap. Without the trap it makes a sound target of
the same model, which shows false alarms. It returns the verdict, and how many errors the answer is from the
truth.
"""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import optimize, special, stats

import bise_ppl as bise
from problems import CONFLICT, conflict_run, diagnostic, stat

SHAPE = (4, 1000)


def _log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _seed(rng):
    return int(rng.integers(2**31))


def _scored(result, name, truth, statistic="mean"):
    gap = stat(result, name, statistic) - truth
    return bool(diagnostic(result, "reliable")), float(gap / stat(result, name, f"mcse_{statistic}"))


def _grid_draws(rng, grid, log_density):
    """Exact draws of a density on a fine, even grid."""
    cells = rng.choice(grid, SHAPE, p=special.softmax(log_density))
    return cells + (grid[1] - grid[0]) * rng.uniform(-0.5, 0.5, SHAPE)


def no_events(a=1.0):
    numpyro.sample("k", dist.Poisson(10 * numpyro.sample("rate", dist.Gamma(a, a))), obs=0)


def all_successes(a=1.0):
    numpyro.sample("k", dist.Binomial(10, numpyro.sample("p", dist.Beta(a, a))), obs=10)


def rate_below_the_floats(rng, trap):
    """A vague gamma prior, and no event."""
    a = _log_uniform(rng, *((0.001, 0.02) if trap else (0.25, 0.7)))
    run = bise.Run.from_draws(no_events, {"rate": np.float32(rng.gamma(1, 1 / 11, SHAPE))})
    result = bise.expect(run, lambda draw: draw["rate"] < 1e-3, {"a": a}, seed=_seed(rng))
    return _scored(result, "value", stats.gamma(a, scale=1 / (10 + a)).cdf(1e-3))


def chance_that_rounds_to_one(rng, trap):
    """A U-shaped beta prior, and no failure."""
    a = _log_uniform(rng, *((0.01, 0.15) if trap else (0.5, 0.9)))
    run = bise.Run.from_draws(all_successes, {"p": np.float32(rng.beta(11, 1, SHAPE))})
    return _scored(bise.reweight(run, {"a": a}, seed=_seed(rng)), "p", (10 + a) / (10 + 2 * a))


def distances(y, centre, signed):
    """Most rows see only how far `mu` is from a centre. The `signed` ones also see on which side it is."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    numpyro.sample("others", dist.Normal().expand([5]))
    numpyro.sample("y", dist.Normal(jnp.where(signed, mu - centre, jnp.abs(mu - centre))), obs=y)


def mode_that_a_fold_opens(rng, trap, **options):
    """With the trap one row tells the side, and without it two do. The score is that row's."""
    centre, signed = rng.uniform(-1, 1), np.arange(20) < (1 if trap else 2)
    y, mu = rng.normal(rng.uniform(3, 8), 1, 20), np.linspace(-12, 12, 12001)
    offset = mu[:, None] - centre
    rows = stats.norm.logpdf(y, np.where(signed, offset, np.abs(offset)))
    joint = rows.sum(axis=1) + stats.norm.logpdf(mu, 0, 5)
    draws = {"mu": _grid_draws(rng, mu, joint), "others": rng.normal(size=(*SHAPE, 5))}
    run = bise.Run.from_draws(distances, draws, {"y": y, "centre": centre, "signed": signed})
    found = bise.cross_validate(run, seed=_seed(rng), **options).isel(observation=0)
    truth = special.logsumexp(joint) - special.logsumexp(joint - rows[:, 0])
    return bool(found["reliable"].values.flat[0]), float((found["elpd_i"] - truth) / found["mcse_elpd_i"])


def many_rows(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.0, 5.0))), obs=y)


def spike_in_a_costly_model(rng, trap, rows=600_000):
    """A spike in the prior, which the data rule out unless the trap is set. It keeps to the old draws."""
    sd, y = rows**-0.5, rng.standard_normal(rows, np.float32)
    mean = sd * (rng.uniform(3.5, 4.5) if trap else rng.uniform(8, 12))
    y += mean - y.mean()
    spiked = dist.MixtureSameFamily(
        dist.Categorical(np.full(2, 0.5)), dist.Normal(0.0, np.array([1e-7, 5.0]))
    )
    slab = special.expit(stats.norm.logpdf(mean, 0, 5) - stats.norm.logpdf(mean, 0, sd))
    run = bise.Run.from_draws(many_rows, {"mu": rng.normal(mean, sd, (4, 250))}, {"y": y}, check=False)
    return _scored(
        bise.reweight(run, priors={"mu": spiked}, transport=False, seed=_seed(rng)), "mu", slab * mean
    )


def cost_and_effect(effect):
    numpyro.sample("cost", dist.Normal(3.0))
    numpyro.sample("effect", dist.Normal(effect))


def ratio_with_no_mean(rng, trap):
    """With the trap, the denominator can be 0 though no draw is near it, so any reliable mean is wrong."""
    effect = rng.uniform(4, 5) if trap else rng.uniform(8, 15)
    draws = {"cost": rng.normal(3, 1, SHAPE), "effect": rng.normal(effect, 1, SHAPE)}
    run = bise.Run.from_draws(cost_and_effect, draws, {"effect": effect})
    result = bise.expect(run, lambda draw: draw["cost"] / draw["effect"], seed=_seed(rng))
    return _scored(result, "value", np.inf if trap else 3 * np.sqrt(2) * special.dawsn(effect / np.sqrt(2)))


def number_needed_to_treat(gap):
    treated, control = numpyro.sample("treated", dist.Normal(gap)), numpyro.sample("control", dist.Normal())
    numpyro.deterministic("needed", 1 / (treated - control))


def site_with_no_mean(rng, trap):
    """A site of the model divides by a difference. The mark `heavy_tailed` counts as a flag."""
    gap = np.sqrt(2) * (rng.uniform(4, 5) if trap else rng.uniform(8, 15))
    draws = {"treated": rng.normal(gap, 1, SHAPE), "control": rng.normal(0, 1, SHAPE)}
    result = bise.reweight(bise.Run.from_draws(number_needed_to_treat, draws, {"gap": gap}), seed=_seed(rng))
    reliable, errors = _scored(result, "needed", np.inf if trap else special.dawsn(gap / 2))
    return reliable and not stat(result, "needed", "heavy_tailed"), errors


def centred(y, sd=0.3):
    tau = jnp.exp(numpyro.sample("log_tau", dist.Normal(1.0, sd)))
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau).expand([len(y)]))), obs=y)


def centred_by_factor(y, sd=0.3):
    theta = numpyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), (len(y),)))
    tau = jnp.exp(numpyro.sample("log_tau", dist.Normal(1.0, sd)))
    numpyro.factor("hierarchy", dist.Normal(0, tau).log_prob(theta))
    numpyro.sample("y", dist.Normal(theta), obs=y)


def neck_of_a_funnel(rng, trap, model=centred):
    """Fresh draws for a wider prior on a centred hierarchy's scale. Similar groups leave its neck open."""
    y, grid = rng.normal(size=8), np.linspace(-16, 6, 11001)
    y *= (rng.uniform(1.8, 2.6) if trap else rng.uniform(5, 8)) / np.sqrt(np.mean(y**2))
    log_likelihood = stats.norm.logpdf(y[:, None], 0, np.hypot(1, np.exp(grid))).sum(axis=0)
    log_tau = _grid_draws(rng, grid, log_likelihood + stats.norm.logpdf(grid, 1, 0.3))
    pull = special.expit(2 * log_tau)[..., None]
    run = bise.Run.from_draws(model, {"log_tau": log_tau, "theta": rng.normal(pull * y, pull**0.5)}, {"y": y})
    mass = special.softmax(log_likelihood + stats.norm.logpdf(grid, 1, 3))
    result = bise.reweight(run, {"sd": 3.0}, transport="always", seed=_seed(rng))
    return _scored(result, "log_tau", np.sqrt(mass @ grid**2 - (mass @ grid) ** 2), "sd")


def neck_written_as_a_factor(rng, trap):
    """The same funnel, where no distribution of a latent site shows it."""
    return neck_of_a_funnel(rng, trap, centred_by_factor)


def main_mode_far_from_the_run(rng, trap):
    """A prior in conflict with its data, whose power moves the mass to a mode with a large `sigma`."""
    power = rng.uniform(1.3, 1.6) if trap else rng.uniform(0.3, 0.8)
    mu, sigma = np.linspace(-5, 13, 1801)[:, None], np.geomspace(0.3, 30, 801)
    squares = len(CONFLICT) * (CONFLICT.var() + (mu - CONFLICT.mean()) ** 2)
    log_density = -(len(CONFLICT) - 1) * np.log(sigma) - squares / (2 * sigma**2)
    mass = special.softmax(log_density - power * (mu**2 / 2 + sigma**2 / 12.5))
    result = bise.reweight(conflict_run(_seed(rng)), powers={"prior": power}, seed=_seed(rng))
    return _scored(result, "mu", (mass * mu).sum())


def tight_regression(x, y, scale):
    b = numpyro.sample("b", dist.Normal(0.0, scale).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("sigma", dist.LogNormal(0.0, 2.0))), obs=y)


def _conflict(rng, rows, columns, run_share, target_share):
    """A regression whose prior conflicts with its data has two modes: a close fit, and a large noise.

    The prior's scale is set so that the close fit has the given shares of the run's mass and the target's.
    """
    x, grid = rng.normal(size=(rows, columns)), np.linspace(-3, 4, 1401)
    y = x @ rng.choice([-4.0, 4.0], columns) + rng.normal(0, 0.5, rows)
    variances, axes = np.linalg.eigh(x @ x.T)

    def log_density(scale):
        sd = np.sqrt(np.exp(2 * grid)[:, None] + scale**2 * variances)
        return stats.norm.logpdf(y @ axes, 0, sd).sum(axis=1) + stats.norm.logpdf(grid, 0, 2)

    def scale_with(share):
        return optimize.brentq(lambda at: special.softmax(log_density(at))[grid < 0.3].sum() - share, 0.1, 3)

    source, scale = scale_with(run_share), scale_with(target_share)
    sigma = np.exp(_grid_draws(rng, grid, log_density(source)))[..., None]
    root = np.linalg.cholesky(np.linalg.inv(x.T @ x / sigma[..., None] ** 2 + np.eye(columns) / source**2))
    b = root @ (root.mT @ (x.T @ y / sigma**2)[..., None] + rng.normal(size=(*SHAPE, columns, 1)))
    draws = {"b": b[..., 0], "sigma": sigma[..., 0]}
    run = bise.Run.from_draws(tight_regression, draws, {"x": x, "y": y, "scale": source})
    result = bise.reweight(run, {"scale": scale}, seed=_seed(rng))
    return _scored(result, "sigma", special.softmax(log_density(scale)) @ np.exp(grid))


def close_fit_behind_a_conflict(rng, trap):
    """A slightly wider prior opens a narrow mode, far from the run in every coordinate."""
    return _conflict(rng, 40, 5, 1e-6, 0.2) if trap else _conflict(rng, 40, 5, 1e-12, 1e-9)


def large_noise_behind_a_conflict(rng, trap):
    """A slightly tighter prior opens a mode that is far lower than the run's, and far wider."""
    return _conflict(rng, 150, 15, 1 - 1e-6, 0.8) if trap else _conflict(rng, 150, 15, 1 - 1e-13, 1 - 1e-11)


KINDS = {
    "a rate below the least float": rate_below_the_floats,
    "a chance that rounds to 1": chance_that_rounds_to_one,
    "a mode that leaving out a row opens": mode_that_a_fold_opens,
    "a spike in a model of 600,000 rows": spike_in_a_costly_model,
    "a ratio with no mean": ratio_with_no_mean,
    "a site with no mean": site_with_no_mean,
    "the neck of a funnel": neck_of_a_funnel,
    "a funnel written as a factor": neck_written_as_a_factor,
    "a main mode far from the run": main_mode_far_from_the_run,
    "a close fit behind a conflict of prior and data": close_fit_behind_a_conflict,
    "a large noise behind such a conflict": large_noise_behind_a_conflict,
}


def study(kind, repeats, seed, **options):
    """A row for each of `repeats` targets with the trap, and as many without."""
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        for number in range(2 * repeats):
            trap = number % 2 == 0
            reliable, errors = kind(np.random.default_rng([seed, number]), trap, **options)
            rows.append({"trap": trap, "reliable": reliable, "errors": errors})
    return pd.DataFrame(rows)


def counts(rows):
    """How many traps were answered rightly or flagged, how many of all were wrong, and the false alarms."""
    right = rows["errors"].abs() < 4
    return {
        "right": int((rows["trap"] & rows["reliable"] & right).sum()),
        "flagged": int((rows["trap"] & ~rows["reliable"]).sum()),
        "wrong in silence": int((rows["reliable"] & ~right).sum()),
        "false alarms": int((~rows["trap"] & ~rows["reliable"]).sum()),
    }
