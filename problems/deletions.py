"""Models whose posteriors are exact without any of their rows. Nothing here comes from the package."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import bise_ppl as bise

SHAPE = (4, 1000)

# The trials of the BCG vaccine in Colditz et al. (1994): cases and others among the vaccinated, then
# controls.
BCG = {
    "Aronson 1948": (4, 119, 11, 128),
    "Ferguson 1949": (6, 300, 29, 274),
    "Rosenthal 1960": (3, 228, 11, 209),
    "Hart 1977": (62, 13536, 248, 12619),
    "Frimodt-Moller 1973": (33, 5036, 47, 5761),
    "Stein 1953": (180, 1361, 372, 1079),
    "Vandiviere 1973": (8, 2537, 10, 619),
    "Madras 1980": (505, 87886, 499, 87892),
    "Coetzee 1968": (29, 7470, 45, 7232),
    "Rosenthal 1961": (17, 1699, 65, 1600),
    "Comstock 1974": (186, 50448, 141, 27197),
    "Comstock 1969": (5, 2493, 3, 2338),
    "Comstock 1976": (27, 16886, 29, 17825),
}


def meta_analysis(y, se, tau_scale=1.0):
    mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
    tau = numpyro.sample("tau", dist.HalfNormal(tau_scale))
    with numpyro.plate("trial", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, se), obs=y)


class MetaAnalysis:
    """The BCG trials' log risk ratios, by quadrature over tau."""

    tau = np.linspace(0, 6, 6001)[1:] - 0.0005

    def __init__(self, tau_scale=1.0):
        cases, others, control_cases, control_others = np.array(list(BCG.values()), float).T
        treated, controls = cases + others, control_cases + control_others
        self.y = np.log(cases / treated * controls / control_cases)
        self.se = np.sqrt(1 / cases - 1 / treated + 1 / control_cases - 1 / controls)
        self.settings = {"y": self.y, "se": self.se, "tau_scale": tau_scale}

    def _given_tau(self, kept):
        """For each tau: its posterior probability, and the mean and precision of mu."""
        y, variance = self.y[kept], self.se[kept] ** 2 + self.tau[:, None] ** 2
        precision = 1 / 4 + (1 / variance).sum(1)
        mu = (y / variance).sum(1) / precision
        log_p = (
            stats.norm.logpdf(y, 0, np.sqrt(variance)).sum(1) + (mu**2 * precision - np.log(precision)) / 2
        )
        return special.softmax(log_p - (self.tau / self.settings["tau_scale"]) ** 2 / 2), mu, precision

    def moments(self, without=()):
        """Each site's mean and sd without some trials. "new" is the effect of a trial that has no data."""
        p, mu, precision = self._given_tau(~np.isin(np.arange(len(self.y)), without))
        means = {"mu": p @ mu, "tau": p @ self.tau, "new": p @ mu}
        squares = {"mu": p @ (mu**2 + 1 / precision), "tau": p @ self.tau**2}
        squares["new"] = squares["mu"] + squares["tau"]
        return {name: (mean, np.sqrt(squares[name] - mean**2)) for name, mean in means.items()}

    def run(self, seed=0, shape=SHAPE):
        rng, (p, mu, precision) = np.random.default_rng(seed), self._given_tau(np.ones(len(self.y), bool))
        at = rng.choice(len(p), shape, p=p)
        tau, mu = self.tau[at], rng.normal(mu[at], precision[at] ** -0.5)
        precision = 1 + (tau[..., None] / self.se) ** 2
        z = rng.normal(tau[..., None] * (self.y - mu[..., None]) / self.se**2 / precision, precision**-0.5)
        draws = {"mu": np.float32(mu), "tau": np.float32(tau), "z": np.float32(z)}
        return bise.Run.from_draws(meta_analysis, draws, self.settings)


def line(x, y, sd):
    b = numpyro.sample("b", dist.Normal(0.0, 5.0).expand([2]))
    numpyro.sample("y", dist.Normal(b[0] + b[1] * x, sd), obs=y)


class Line:
    """A straight line with known noise, whose slope is `b[1]`."""

    def __init__(self, x, y, sd=1.0):
        self.settings = {"x": x, "y": y, "sd": sd}
        design = np.c_[np.ones(len(x)), x] / np.reshape(sd, (-1, 1))
        self._precisions = design[:, :, None] * design[:, None, :]
        self._sums = design * (y / sd)[:, None]

    @classmethod
    def random(cls, rows, slope, seed=0, outliers=0):
        """The noise is fitted out, so the estimate is near `slope`. Outliers lie together, far out."""
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=(2, rows))
        y = slope * x + noise - np.polyval(np.polyfit(x, noise, 1), x)
        x[:outliers], y[:outliers] = rng.normal([[25.0], [15.0]], 0.2, (2, outliers))
        return cls(x, y)

    def posterior(self, without=()):
        """The mean and the covariance of `b` without some rows."""
        kept = ~np.isin(np.arange(len(self._sums)), without)
        covariance = np.linalg.inv(np.eye(2) / 25 + self._precisions[kept].sum(0))
        return covariance @ self._sums[kept].sum(0), covariance

    def slope(self, without=(), score=0.0):
        """The slope's mean, plus `score` of its sds."""
        mean, covariance = self.posterior(without)
        return mean[1] + score * np.sqrt(covariance[1, 1])

    def greedy(self, threshold, score=0.0, groups=None):
        """The rows, or groups, that exact greedy deletion drops until `slope` passes the threshold."""
        groups = np.arange(len(self._sums)) if groups is None else groups
        members = np.unique(groups)[:, None] == groups
        precisions, sums = np.tensordot(members * 1.0, self._precisions, 1), members @ self._sums
        side, dropped = np.sign(self.slope(score=score) - threshold), []
        while True:
            kept = ~np.isin(np.arange(len(sums)), dropped)
            covariances = np.linalg.inv(
                np.eye(2) / 25 + precisions[kept].sum(0) - precisions * kept[:, None, None]
            )
            slopes = np.sum(covariances[:, 1] * (sums[kept].sum(0) - sums), axis=1)
            margins = np.where(
                kept, side * (slopes + score * np.sqrt(covariances[:, 1, 1]) - threshold), np.inf
            )
            dropped.append(margins.argmin())
            if margins.min() < 0:
                return np.unique(groups)[dropped]

    def run(self, seed=0, shape=SHAPE):
        draws = np.random.default_rng(seed).multivariate_normal(*self.posterior(), shape)
        return bise.Run.from_draws(line, {"b": np.float32(draws)}, self.settings, check=False)


def radon(county, floor, y):
    """The varying-intercept model of Gelman and Hill (2007, chapter 12), not centred."""
    mean, slope = (
        numpyro.sample("mean", dist.Normal(0.0, 5.0)),
        numpyro.sample("slope", dist.Normal(0.0, 5.0)),
    )
    tau, sigma = numpyro.sample("tau", dist.HalfNormal(1.0)), numpyro.sample("sigma", dist.HalfNormal(1.0))
    with numpyro.plate("county", 85):
        level = numpyro.deterministic("level", mean + tau * numpyro.sample("z", dist.Normal()))
    numpyro.sample("y", dist.Normal(level[county] + slope * floor, sigma), obs=y)


def radon_like(seed=0):
    """Simulated data of the Minnesota survey's shape: 919 homes in 85 counties, of 1 to 116 homes."""
    rng = np.random.default_rng(seed)
    sizes = np.r_[116, 105, 63, 52, 46, 32, 1 + rng.multinomial(426, rng.dirichlet(np.full(79, 1.5)))]
    county, floor = np.repeat(np.arange(85), sizes), rng.random(919) < 0.17
    y = rng.normal(1.46, 0.33, 85)[county] - 0.69 * floor + rng.normal(0, 0.76, 919)
    return {"county": county, "floor": floor * 1.0, "y": y}


def sparse_logistic(x, y):
    """The regularised horseshoe of Piironen and Vehtari (2017), with 5 columns expected and a slab of 2."""
    rows, columns = x.shape
    tau = 2 * 5 / (columns - 5) / np.sqrt(rows) * numpyro.sample("tau", dist.HalfCauchy())
    with numpyro.plate("column", columns):
        scale, z = tau * numpyro.sample("local", dist.HalfCauchy()), numpyro.sample("z", dist.Normal())
    logits = numpyro.sample("intercept", dist.Normal(0.0, 2.5)) + x @ (z * scale / jnp.sqrt(1 + scale**2 / 4))
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def sparse_logistic_data(rows=130, columns=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    return {"x": x, "y": 1.0 * (rng.logistic(size=rows) < x[:, :5] @ [2.5, -2.0, 1.5, 1.0, -1.0])}
