"""Posteriors with known answers, for the calibration study. SciPy and quadrature give every truth.

A family maps a position, in rough posterior standard deviations, and a width to a model's settings.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from scipy.special import logsumexp

import problems

LEVELS = {"q2.5": 0.025, "q5": 0.05, "q50": 0.5, "q95": 0.95, "q97.5": 0.975}
# The study asks for the chance of lying beyond each target's own quantiles, in either tail.
CHANCES = {"p0.5": 0.005, "p2": 0.02, "p5": 0.05, "p10": 0.1}


def with_events(model, site):
    """`model` with one more setting, `cuts`, and a site that says which of them `site` lies below."""

    def extended(cuts=0.0, **settings):
        with numpyro.handlers.trace() as trace:
            model(**settings)
        numpyro.deterministic("below", jnp.ravel(trace[site]["value"])[0] < cuts)

    return extended


def normal(a, b, size):
    numpyro.sample("x", dist.Normal(a, b).expand([size]))


def skewed(a, b, size):
    numpyro.sample("x", dist.Gamma(a, b).expand([size]))


def heavy_tailed(a, b, size):
    numpyro.sample("x", dist.StudentT(6.0, a, b).expand([size]))


def bounded(a, b, size):
    numpyro.sample("x", dist.Beta(a, b).expand([size]))


def two_mode(a, b, size):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (size,), ()))
    modes = [dist.Normal(a + side, b).log_prob(x) for side in (-1.6, 1.6)]
    numpyro.factor("modes", jnp.logaddexp(modes[0] + np.log(0.7), modes[1] + np.log(0.3)))


class TwoModes:
    """0.7 N(a - 1.6, b) + 0.3 N(a + 1.6, b), with the methods of a SciPy distribution that the study uses."""

    def __init__(self, a, b):
        self.a, self.b = a, b
        self.grid = np.linspace(a - 1.6 - 8 * b, a + 1.6 + 8 * b, 8001)
        self.levels = 0.7 * stats.norm.cdf(self.grid, a - 1.6, b) + 0.3 * stats.norm.cdf(
            self.grid, a + 1.6, b
        )

    def logpdf(self, x):
        low, high = (stats.norm.logpdf(x, self.a + side, self.b) for side in (-1.6, 1.6))
        return np.logaddexp(low + np.log(0.7), high + np.log(0.3))

    def ppf(self, level):
        return np.interp(level, self.levels, self.grid)

    def mean(self):
        return self.a - 0.4 * 1.6

    def std(self):
        return np.sqrt(self.b**2 + 0.21 * 3.2**2)


def _chains(rng, shape, rho):
    """Standard normal AR(1) chains."""
    noise = rng.normal(size=shape)
    for step in range(1, shape[1] if rho else 0):
        noise[:, step] = rho * noise[:, step - 1] + np.sqrt(1 - rho**2) * noise[:, step]
    return noise


class Product:
    """`size` independent copies of one distribution."""

    site = "x"

    def __init__(self, model, parameters, reference, points, sizes):
        self.name, self.model, self.sizes = model.__name__.replace("_", "-"), with_events(model, "x"), sizes
        self.parameters, self.reference, self.points = parameters, reference, points

    def settings(self, position, log_width, size):
        a, b = self.parameters(position / np.sqrt(size), np.exp(log_width / np.sqrt(size)))
        return {"a": float(a), "b": float(b), "size": size}

    def of(self, settings):
        return self.reference(settings["a"], settings["b"])

    def draws(self, settings, rng, shape, rho):
        return {"x": self.of(settings).ppf(stats.norm.cdf(_chains(rng, (*shape, settings["size"]), rho)))}

    def quantile(self, settings, level):
        return self.of(settings).ppf(level)

    def truth(self, settings):
        exact = self.of(settings)
        return {"mean": exact.mean(), "sd": exact.std(), "evidence": 0.0}

    def log_kappa(self, target, source):
        with np.errstate(all="ignore"):
            terms = 2 * self.of(target).logpdf(self.points) - self.of(source).logpdf(self.points)
            terms += np.log(np.gradient(self.points))
        diverges = max(terms[0], terms[-1]) > terms.max() - 5
        return np.inf if diverges else target["size"] * logsumexp(terms)


def contrast(a, b, size):
    moved, others = (
        numpyro.sample("moved", dist.Normal(a, b)),
        numpyro.sample("others", dist.Normal().expand([size])),
    )
    numpyro.deterministic("x", moved - others.sum())


class Contrast(Product):
    """A difference, as between a trial's arms. The weights read one term, so they only hint at its tails."""

    def __init__(self):
        super().__init__(contrast, lambda position, width: (position, width), stats.norm, _LINE, (1, 3))
        self.moved = Product(normal, self.parameters, stats.norm, _LINE, (1,))

    def settings(self, position, log_width, size):
        return self.moved.settings(position, log_width, 1) | {"size": size}

    def of(self, settings):
        return stats.norm(settings["a"], np.sqrt(settings["b"] ** 2 + settings["size"]))

    def draws(self, settings, rng, shape, rho):
        moved = settings["a"] + settings["b"] * _chains(rng, shape, rho)
        return {"moved": moved, "others": _chains(rng, (*shape, settings["size"]), rho)}

    def log_kappa(self, target, source):
        return self.moved.log_kappa(target | {"size": 1}, source)


class Hierarchical:
    """Eight schools, over the scales of both priors. The study reads tau."""

    name, site, sizes = "hierarchical", "tau", (10,)
    model = staticmethod(with_events(problems.eight_schools, "tau"))

    def settings(self, position, log_width, size):
        scales = {
            "tau_scale": float(3 * np.exp(1.2 * position)),
            "mu_scale": float(5 * np.exp(1.5 * log_width)),
        }
        return {"y": problems.Y, "sigma": problems.SIGMA, **scales}

    def of(self, settings):
        return problems.Schools(settings["tau_scale"], settings["mu_scale"], points=4001)

    def draws(self, settings, rng, shape, rho):
        """Exact draws, each kept for another step with chance `rho`, as a Metropolis chain would."""
        exact = problems.Schools(settings["tau_scale"], settings["mu_scale"]).draws(
            rng.integers(2**31), shape
        )
        source = np.maximum.accumulate(
            np.where(rng.uniform(size=shape) < rho, 0, np.arange(shape[1])), axis=1
        )
        return {name: value[np.arange(shape[0])[:, None], source] for name, value in exact.items()}

    def quantile(self, settings, level):
        exact = self.of(settings)
        return np.interp(level, np.cumsum(exact.p) - exact.p / 2, exact.tau)

    def truth(self, settings):
        exact = self.of(settings)
        return {"mean": exact.mean["tau"], "sd": exact.sd["tau"], "evidence": exact.log_evidence}

    def log_kappa(self, target, source):
        """`p_target² / p_source` is the same model with other priors, so its evidence gives κ."""
        scale = (2 / target["mu_scale"] ** 2 - 1 / source["mu_scale"] ** 2 + 0j) ** -0.5
        priors = [stats.halfcauchy(0, each["tau_scale"]).logpdf for each in (target, source)]
        if scale.imag:
            return self._log_kappa_by_draws(target, source, priors)
        square = problems.Schools(
            1, scale.real, log_prior=lambda tau: 2 * priors[0](tau) - priors[1](tau), points=4001
        )
        constant = np.log(scale.real * source["mu_scale"] / target["mu_scale"] ** 2)
        return (
            square.log_evidence + constant + self.of(source).log_evidence - 2 * self.of(target).log_evidence
        )

    def _log_kappa_by_draws(self, target, source, priors):
        """The same where that prior is improper: the mean ratio over many exact draws of the target."""
        exact = self.of(target)
        draws = exact.draws(0, (1, 20000))
        ratio = priors[0](draws["tau"]) - priors[1](draws["tau"])
        ratio += stats.norm.logpdf(draws["mu"], 0, target["mu_scale"]) - stats.norm.logpdf(
            draws["mu"], 0, source["mu_scale"]
        )
        return logsumexp(ratio) - np.log(ratio.size) + self.of(source).log_evidence - exact.log_evidence


def grouped(y, kept, spread):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("group", len(y)):
        effect = numpyro.sample("effect", dist.Normal(mean, spread))
        with numpyro.handlers.mask(mask=kept):
            numpyro.sample("y", dist.Normal(effect[:, None]).expand(y.shape).to_event(1), obs=y)
    # The study reads the effect of the first group that is left out.
    numpyro.deterministic("x", effect[jnp.argmin(kept)])


class Groups:
    """A normal hierarchy from which groups are left out. Their effects widen, so the weights have a tail.

    `y` is `(group, row)`.
    """

    name, site, model = "hierarchy that loses groups", "x", staticmethod(with_events(grouped, "x"))

    def _posterior(self, settings):
        """The mean and covariance of the overall mean and the effects."""
        kept, (count, rows) = settings["kept"], settings["y"].shape
        prior = 1 + np.diag(np.r_[0, np.full(count, settings["spread"] ** 2)])
        covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(np.r_[0, rows * kept]))
        return covariance @ np.r_[0, settings["y"].sum(axis=1) * kept], covariance

    def of(self, settings):
        (mean, covariance), at = self._posterior(settings), 1 + np.argmin(settings["kept"])
        return stats.norm(mean[at], np.sqrt(covariance[at, at]))

    def draws(self, settings, rng, shape, rho):
        mean, covariance = self._posterior(settings)
        points = mean + _chains(rng, (*shape, len(mean)), rho) @ np.linalg.cholesky(covariance).T
        return {"mean": points[..., 0], "effect": points[..., 1:]}

    def quantile(self, settings, level):
        return self.of(settings).ppf(level)

    def truth(self, settings):
        y, exact = settings["y"][settings["kept"]], self.of(settings)
        together = np.kron(np.eye(len(y)), np.ones((y.shape[1],) * 2))
        marginal = stats.multivariate_normal(cov=1 + settings["spread"] ** 2 * together + np.eye(y.size))
        return {"mean": exact.mean(), "sd": exact.std(), "evidence": marginal.logpdf(y.ravel())}

    def log_kappa(self, target, source):
        (mean, covariance), (other_mean, other) = self._posterior(target), self._posterior(source)
        blend, gap = 2 * other - covariance, mean - other_mean
        if np.linalg.eigvalsh(blend).min() <= 0:
            return np.inf
        log_det = [np.linalg.slogdet(each)[1] for each in (other, covariance, blend)]
        return gap @ np.linalg.solve(blend, gap) + log_det[0] - (log_det[1] + log_det[2]) / 2


def three_studies(events, successes, reading, gap, read):
    """A count, 30 trials, and a reading that may be off by `gap`. `read` picks one parameter."""
    rate = numpyro.sample("rate", dist.Gamma(1.0, 0.1))
    chance = numpyro.sample("chance", dist.Beta(1.0, 1.0))
    level = numpyro.sample("level", dist.Normal(0.0, 10.0))
    numpyro.sample("events", dist.Poisson(rate), obs=events)
    numpyro.sample("successes", dist.Binomial(30, chance), obs=successes)
    errors = dist.Normal(jnp.stack([level, level + gap]), 0.5)
    numpyro.sample(
        "reading", dist.MixtureSameFamily(dist.Categorical(np.array([0.7, 0.3])), errors), obs=reading
    )
    numpyro.deterministic("x", jnp.stack([rate, chance, level])[read])


class _Level:
    """The posterior of `level`, a mixture of two normals, with the methods of a SciPy distribution."""

    def __init__(self, reading, gap):
        readings, shrink = np.array([reading, reading - gap]), 100 / 100.25
        joint = np.log([0.7, 0.3]) + stats.norm.logpdf(readings, 0, np.sqrt(100.25))
        self.log_evidence, self.shares = logsumexp(joint), np.exp(joint - logsumexp(joint))
        self.means, self.sd = shrink * readings, 0.5 * np.sqrt(shrink)

    def ppf(self, level):
        grid = np.linspace(self.means.min() - 4, self.means.max() + 4, 8001)
        return np.interp(level, stats.norm.cdf(grid[:, None], self.means, self.sd) @ self.shares, grid)

    def mean(self):
        return self.shares @ self.means

    def std(self):
        return np.sqrt(self.sd**2 + self.shares @ (self.means - self.mean()) ** 2)


class DataSets:
    """Data sets for one model. Half give nearly normal posteriors, and the rest have one hard feature."""

    site, model = "x", staticmethod(with_events(three_studies, "x"))
    SHAPES = ("easy", "skewed", "easy", "bounded", "easy", "two-mode")

    def settings(self, shape, rng):
        """Data whose posterior has this shape."""
        easy = {"events": rng.integers(15, 80), "successes": rng.integers(6, 25), "gap": 0.0}
        hard = {
            "easy": {"read": rng.integers(3)},
            "skewed": {"read": 0, "events": rng.integers(2)},
            "bounded": {"read": 1, "successes": rng.choice([0, 1, 29, 30])},
            "two-mode": {
                "read": 2,
                "gap": rng.choice([-1, 1]) * np.exp(rng.uniform(np.log(1.5), np.log(15))),
            },
        }
        return easy | {"reading": rng.normal(0, 3)} | hard[shape]

    def _parts(self, settings):
        successes = settings["successes"]
        rate = stats.gamma(1 + settings["events"], scale=1 / 1.1)
        return rate, stats.beta(1 + successes, 31 - successes), _Level(settings["reading"], settings["gap"])

    def draws(self, settings, rng, shape, rho):
        parts = zip(("rate", "chance", "level"), self._parts(settings), strict=True)
        return {name: exact.ppf(stats.norm.cdf(_chains(rng, shape, rho))) for name, exact in parts}

    def quantile(self, settings, level):
        return self._parts(settings)[settings["read"]].ppf(level)

    def truth(self, settings):
        parts = self._parts(settings)
        # The count is geometric, and every number of successes is equally likely.
        evidence = parts[2].log_evidence - settings["events"] * np.log(1.1)
        exact = parts[settings["read"]]
        return {"mean": exact.mean(), "sd": exact.std(), "evidence": evidence}

    def log_kappa(self, target, source):
        """Fresh draws should answer every one of these, so each counts as within reach."""
        return 0.0


def _gamma(position, width):
    shape = 3 / width**2
    return shape, shape / np.exp(0.55 * position)


def _beta(position, width):
    mean = 1 / (1 + np.exp(0.6 - 0.6 * position))
    return 12 * mean / width**2, 12 * (1 - mean) / width**2


_LINE = np.sinh(np.linspace(-7, 7, 4001))
FAMILIES = [
    Product(normal, lambda position, width: (position, width), stats.norm, _LINE, (1, 5, 50)),
    Product(
        skewed, _gamma, lambda a, b: stats.gamma(a, scale=1 / b), np.geomspace(1e-12, 1e4, 4001), (1, 10)
    ),
    Product(
        heavy_tailed, lambda position, width: (position, width), lambda a, b: stats.t(6, a, b), _LINE, (1, 10)
    ),
    Product(bounded, _beta, stats.beta, 1 / (1 + np.exp(-np.linspace(-28, 28, 4001))), (1, 20)),
    Hierarchical(),
    Product(two_mode, lambda position, width: (position, width), TwoModes, _LINE, (1, 2)),
    Contrast(),
]
