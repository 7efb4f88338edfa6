"""Models whose evidence, folds and draws are all exact. Nothing here comes from the package."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import linalg, special, stats

import bise_ppl as bise
from problems import assert_less

SHAPE = (4, 1000)


def regression(x, y, group=None, scale=3.0, centred=True):
    """Every prior's scale is in units of sigma, so that all but `tau` integrates out by hand."""
    sigma = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(2.0, 1.0)))
    mean = x @ numpyro.sample("b", dist.Normal(0.0, scale * sigma).expand([x.shape[1]]))
    if group is not None:
        spread = sigma * numpyro.sample("tau", dist.LogNormal(0.0, 0.5))
        with numpyro.plate("group", group.max() + 1):
            u = numpyro.sample("u", dist.Normal(0.0, spread if centred else 1.0))
        mean += (u if centred else spread * u)[group]
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


class Regression:
    """The posteriors of `regression` under any weights on the rows, by quadrature over tau."""

    model = staticmethod(regression)

    def __init__(self, x, y, group=None, scale=3.0, centred=True):
        self.settings = {"x": x, "y": y, "group": group, "scale": scale, "centred": centred}
        self.y, self.design, self.tau = y, x, np.ones(1)
        self.variances, self.log_prior = np.full((1, x.shape[1]), scale**2), np.zeros(1)
        if group is not None:
            log_tau, effects = np.linspace(-2.5, 2.5, 101), np.eye(group.max() + 1)[group]
            self.design, self.tau = np.c_[x, effects], np.exp(log_tau)
            self.variances = np.c_[
                self.variances.repeat(101, 0), np.outer(self.tau**2, np.ones(effects.shape[1]))
            ]
            self.log_prior = special.log_softmax(stats.norm(0, 0.5).logpdf(log_tau))

    @classmethod
    def random(cls, rows, columns, groups=0, spread=1.0, seed=0, **settings):
        """Groups have uneven sizes, as counties do."""
        rng = np.random.default_rng(seed)
        x = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
        y, group = x @ rng.normal(size=columns) + rng.normal(size=rows), None
        if groups:
            sizes = special.softmax(rng.normal(size=groups))
            group = rng.permutation(np.r_[np.arange(groups), rng.choice(groups, rows - groups, p=sizes)])
            y += spread * rng.normal(size=groups)[group]
        return cls(x, y, group, **settings)

    @classmethod
    def autoregression(cls, steps, order, seed=0):
        series = np.random.default_rng(seed).normal(size=steps + order)
        for step in range(1, len(series)):
            series[step] += 0.7 * series[step - 1]
        lags = np.lib.stride_tricks.sliding_window_view(series[:-1], order)
        return cls(np.c_[np.ones(steps), lags], series[order:], scale=1.0)

    def _given_tau(self, weights, at=slice(None)):
        """For each tau: the log evidence, the coefficients' normal, and the variance's inverse gamma."""
        weighted = self.design.T * weights
        variances, cross = self.variances[at], weighted @ self.y
        root = np.linalg.cholesky(weighted @ self.design + np.eye(len(cross)) / variances[:, None])
        mean = np.array([linalg.cho_solve((each, True), cross) for each in root])
        shape, scale = 2 + weights.sum() / 2, 1 + (weights @ self.y**2 - mean @ cross) / 2
        log_det = np.log(np.diagonal(root, 0, 1, 2)).sum(1) + np.log(variances).sum(1) / 2
        log_z = (
            special.gammaln(shape) - shape * np.log(scale) - log_det - weights.sum() * np.log(2 * np.pi) / 2
        )
        return log_z + self.log_prior[at], mean, root, shape, scale

    def log_evidence(self, weights=1.0):
        return special.logsumexp(self._given_tau(weights * np.ones(len(self.y)))[0])

    def predictive(self, out, weights=1.0):
        """The log density of each of the rows `out`, given the others."""
        log_z, mean, root, shape, scale = self._given_tau(weights * ~out)
        x = self.design[out]
        spread = np.array(
            [1 + np.square(linalg.solve_triangular(each, x.T, lower=True)).sum(0) for each in root]
        )
        log_t = stats.t.logpdf(self.y[out], 2 * shape, mean @ x.T, np.sqrt(scale[:, None] / shape * spread))
        return special.logsumexp(log_t + special.log_softmax(log_z)[:, None], axis=0)

    def draws(self, seed, shape=SHAPE):
        rng, count, columns = np.random.default_rng(seed), np.prod(shape), self.settings["x"].shape[1]
        log_z, mean, root, a, scale = self._given_tau(np.ones(len(self.y)))
        at = rng.choice(len(log_z), count, p=special.softmax(log_z))
        variance, noise = scale[at] / rng.gamma(a, size=count), rng.normal(size=(count, mean.shape[1]))
        for each in np.unique(at):
            noise[at == each] = linalg.solve_triangular(root[each].T, noise[at == each].T).T
        values = mean[at] + np.sqrt(variance)[:, None] * noise
        draws = {"variance": variance, "b": values[:, :columns]}
        if self.settings["group"] is not None:
            spread = 1.0 if self.settings["centred"] else (self.tau[at] * np.sqrt(variance))[:, None]
            draws |= {"tau": self.tau[at], "u": values[:, columns:] / spread}
        return {name: np.float32(value).reshape(*shape, *value.shape[1:]) for name, value in draws.items()}

    def run(self, seed=0, shape=SHAPE):
        return bise.Run.from_draws(self.model, self.draws(seed, shape), self.settings, check=False)


def counts(group, y):
    rate = numpyro.sample("rate", dist.Gamma(1.0, 0.5).expand([group.max() + 1]))
    numpyro.sample("y", dist.Poisson(rate[group]), obs=y)


class Counts:
    """A rate for each group, with a skewed posterior."""

    model, run = staticmethod(counts), Regression.run

    def __init__(self, groups, each, seed=0):
        rng, self.group = np.random.default_rng(seed), np.repeat(np.arange(groups), each)
        self.y = rng.poisson(rng.gamma(1.0, 2.0, groups)[self.group])
        self.settings = {"group": self.group, "y": self.y}

    def _posterior(self, weights):
        return 1 + np.bincount(self.group, weights * self.y), 0.5 + np.bincount(self.group, weights)

    def log_evidence(self, weights=1.0):
        weights = weights * np.ones(len(self.y))
        shape, rate = self._posterior(weights)
        return np.sum(
            special.gammaln(shape) - shape * np.log(rate) + np.log(0.5)
        ) - weights @ special.gammaln(self.y + 1)

    def predictive(self, out, weights=1.0):
        shape, rate = (each[self.group[out]] for each in self._posterior(weights * ~out))
        return stats.nbinom.logpmf(self.y[out], shape, rate / (1 + rate))

    def draws(self, seed, shape=SHAPE):
        a, rate = self._posterior(np.ones(len(self.y)))
        return {"rate": np.float32(np.random.default_rng(seed).gamma(a, 1 / rate, (*shape, len(a))))}


def by_folds(problem, labels, weights=1.0):
    """The exact `elpd_i` and `elpd_fold`."""
    rows, folds = np.zeros(len(labels)), []
    for out in (labels == label for label in np.unique(labels)):
        rows[out] = problem.predictive(out, weights)
        folds.append(problem.log_evidence(np.where(out, 1.0, weights)) - problem.log_evidence(weights * ~out))
    return rows, np.array(folds)


def by_origins(problem, future, horizon):
    """The exact `elpd_i` and `elpd_fold`, which are the same."""
    steps = np.arange(len(problem.y))
    log_z = np.array([problem.log_evidence(steps < stop) for stop in range(future, len(steps) + 1)])
    return (log_z[horizon:] - log_z[:-horizon],) * 2


def assert_exact(result, rows, folds, *, within):
    """Every fold is reliable, and every score is within its small error of the truth."""
    assert result["reliable"].all(), set(result["reason"].values)
    for name, truth in (("elpd_i", rows), ("elpd_fold", folds), ("elpd", rows.sum())):
        error = result[f"mcse_{name}"].values
        # Four errors for one score, and as rare an event among several. The rest is float32's rounding.
        limit = stats.norm.isf(stats.norm.sf(4) / np.size(truth))
        assert_less(np.abs(result[name].values - truth), limit * error + 1e-4)
    assert_less(result["mcse_elpd_i"].values, within)
