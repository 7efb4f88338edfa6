"""Posteriors whose draws do not show all their evidence, each as a model, draws and the log evidence."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

SHAPE = (4, 1000)
# So far apart that no row could belong to another cluster, and each labelling's evidence has a closed form.
CLUSTERS = [np.array([-12.4, -11.1, -12.9, -11.8]), np.array([11.6, 12.7]), np.array([0.4, -0.7, 0.1])]
SCALE = 10.0
# The products of the rows of the loadings [[6, 0], [3, 5]].
PRODUCTS = np.array([[36.0, 18.0], [18.0, 34.0]])


def of_cluster(y, loc=0.0, scale=SCALE):
    return stats.multivariate_normal(np.full(len(y), loc), np.eye(len(y)) + scale**2).logpdf(y)


def of_clusters(locs):
    """The log evidence of the first clusters, summed over their labellings, apart from the weights' part."""
    orders = itertools.permutations(locs)
    return special.logsumexp([sum(map(of_cluster, CLUSTERS, order)) for order in orders])


def means(rng, locs):
    precisions = [len(y) + SCALE**-2 for y in CLUSTERS]
    parts = zip(CLUSTERS, locs, precisions, strict=False)
    return np.stack([rng.normal((y.sum() + loc / SCALE**2) / p, p**-0.5, SHAPE) for y, loc, p in parts], -1)


def observe(weights, mu):
    y = np.concatenate(CLUSTERS[: len(mu)])
    numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, 1.0)), obs=y)


def three_with_weights(rng):
    def model():
        # A site of the same length that has nothing to do with the components.
        numpyro.sample("other", dist.Normal(jnp.arange(3.0), 0.1))
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(3)))
        observe(weights, numpyro.sample("mu", dist.Normal(0.0, SCALE).expand([3])))

    counts = np.array([4, 2, 3])
    draws = {"other": rng.normal(np.arange(3), 0.1, (*SHAPE, 3)), "weights": rng.dirichlet(1 + counts, SHAPE)}
    of_weights = special.gammaln(1 + counts).sum() - special.gammaln(12) + special.gammaln(3)
    return model, draws | {"mu": means(rng, [0, 0, 0])}, of_clusters([0, 0, 0]) + of_weights


def a_site_for_each_and_one_weight(rng):
    def model():
        p = numpyro.sample("p", dist.Beta(1.0, 1.0))
        mu = [numpyro.sample(name, dist.Normal(0.0, SCALE)) for name in ("mu1", "mu2")]
        observe(jnp.stack([p, 1 - p]), jnp.stack(mu))

    mu = means(rng, [0, 0])
    draws = {"p": rng.beta(5, 3, SHAPE), "mu1": mu[..., 0], "mu2": mu[..., 1]}
    return model, draws, of_clusters([0, 0]) + special.betaln(5, 3)


def sampled_labels(rng):
    def model():
        mu = numpyro.sample("mu", dist.Normal(0.0, SCALE).expand([2]))
        label = numpyro.sample("label", dist.Bernoulli(0.5).expand([6]))
        numpyro.sample("y", dist.Normal(mu[label], 1.0), obs=np.concatenate(CLUSTERS[:2]))

    labels = np.broadcast_to([0, 0, 0, 0, 1, 1], (*SHAPE, 6))
    return model, {"mu": means(rng, [0, 0]), "label": labels}, of_clusters([0, 0]) - 6 * np.log(2)


def two_means(offset=0.0, ordered=False):
    mu = numpyro.sample("mu", dist.Normal(offset * jnp.array([-1.0, 1.0]), SCALE))
    if ordered:
        numpyro.factor("order", jnp.where(mu[0] < mu[1], 0.0, -jnp.inf))
    observe(jnp.ones(2) / 2, mu)


def priors_that_differ(rng):
    return lambda: two_means(2.0), {"mu": means(rng, [-2, 2])}, of_clusters([-2, 2]) - 6 * np.log(2)


def ordered(rng):
    return lambda: two_means(ordered=True), {"mu": means(rng, [0, 0])}, of_clusters([0, 0]) - 7 * np.log(2)


def two_empty_components_that_do_switch(rng):
    y = np.full(3, 9.0)

    def model():
        mu = numpyro.sample("mu", dist.Normal().expand([3]))
        numpyro.factor("y", logsumexp(dist.Normal(mu[:, None]).log_prob(y).sum(axis=1)) - np.log(3))

    return model, {"mu": rng.normal([6.75, 0, 0], [0.5, 1, 1], (*SHAPE, 3))}, of_cluster(y, scale=1.0)


def sign_of_a_loading(rng):
    def model():
        loading = numpyro.sample("loading", dist.Normal(0.0, SCALE))
        numpyro.sample("y", dist.Normal(-jnp.abs(loading), 1.0), obs=CLUSTERS[0])

    return model, {"loading": means(rng, [0])[..., 0]}, of_cluster(CLUSTERS[0]) + np.log(2)


def triangular_loadings(loc=0.0):
    a, b, c = numpyro.sample("loadings", dist.Normal(loc, 5.0).expand([3]))
    loadings = jnp.array([[a, 0.0], [b, c]])
    numpyro.sample("y", dist.Normal(loadings @ loadings.T, 1.0), obs=PRODUCTS)


def signs_of_two_factors(rng, loc=0.0):
    """Each column's signs leave the likelihood as it is, so the prior is summed over them."""
    prior = stats.norm(loc, 5.0).logpdf

    def log_prior(a, b, c):
        return np.logaddexp(prior(a) + prior(b), prior(-a) + prior(-b)) + np.logaddexp(prior(c), prior(-c))

    steps = np.linspace(-0.6, 0.6, 61)
    a, b, c = (each.ravel() for each in np.meshgrid(6 + steps, 3 + steps, 5 + steps))
    products = np.stack([a * a, a * b, a * b, b * b + c * c], -1)
    likelihood = stats.norm.logpdf(PRODUCTS.ravel(), products).sum(-1)
    cells = rng.choice(len(a), SHAPE, p=special.softmax(likelihood + prior(a) + prior(b) + prior(c)))
    draws = np.stack([a, b, c], -1)[cells] + rng.uniform(-0.01, 0.01, (*SHAPE, 3))
    truth = special.logsumexp(likelihood + log_prior(a, b, c)) + 3 * np.log(0.02)
    return lambda: triangular_loadings(loc), {"loadings": draws}, truth


def signs_and_order_of_two_factors(rng):
    """The likelihood sees the line along which each column lies, but not its sign or its place."""
    lines = np.array([[12.0, -11.0], [11.5, 13.0], [-12.0, 10.0]])

    def model():
        loadings = numpyro.sample("loadings", dist.Normal(0.0, SCALE).expand([3, 2]))
        upright = loadings * jnp.sign(loadings[0])
        by_order = [dist.Normal(each).log_prob(lines * [1, -1]).sum() for each in (upright, upright[:, ::-1])]
        numpyro.factor("y", jnp.logaddexp(*by_order))

    shrink = 1 / (1 + SCALE**-2)
    draws = rng.normal(shrink * lines, shrink**0.5, (*SHAPE, 3, 2))
    return model, {"loadings": draws}, stats.norm(0, np.hypot(1, SCALE)).logpdf(lines).sum() + np.log(8)


def means_that_mirror_each_other(rng):
    """Changing both signs leads to the same mode as exchanging the labels, which must count only once."""
    y = np.array([-12.0, -11.0, 11.0, 12.0])

    def model():
        mu = numpyro.sample("mu", dist.Normal(0.0, SCALE).expand([2]))
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), dist.Normal(mu)), obs=y)

    precision = 2 + SCALE**-2
    draws = rng.normal(np.array([-23, 23]) / precision, precision**-0.5, (*SHAPE, 2))
    return model, {"mu": draws}, 2 * of_cluster(y[2:]) - 3 * np.log(2)


def angles(rng):
    y = np.array([3.0, -0.5])

    def model():
        numpyro.sample("y", dist.VonMises(numpyro.sample("x", dist.VonMises(y, 1.0)), 2.0), obs=y)

    # Chains start on different turns, and one moves on to the next.
    turns = np.arange(4)[:, None, None] + (np.arange(1000) > 600)[:, None]
    draws = {"x_unwrapped": rng.vonmises(y, 3.0, (*SHAPE, 2)) + 2 * np.pi * turns}
    truth = 2 * np.log(special.i0(3) / (2 * np.pi * special.i0(1) * special.i0(2)))
    return numpyro.handlers.reparam(model, {"x": CircularReparam()}), draws, truth


def no_events(rng):
    def model():
        numpyro.sample("k", dist.Poisson(10 * numpyro.sample("rate", dist.Gamma(0.01, 0.01))), obs=0)

    log_rate = np.log(rng.gamma(1.01, 1 / 10.01, SHAPE)) + np.log(rng.random(SHAPE)) / 0.01
    rate = np.maximum(np.exp(log_rate), np.finfo(np.float32).tiny).astype(np.float32)
    return model, {"rate": rate}, 0.01 * np.log(0.01 / 10.01)


def empty_categories(rng):
    counts, concentration = np.array([7, 0, 2, 0]), np.full(4, 0.1)

    def model():
        numpyro.sample(
            "k", dist.Multinomial(9, numpyro.sample("p", dist.Dirichlet(concentration))), obs=counts
        )

    # A float32 sampler sees only a little of the mass where the last element is under its rounding error.
    last = float(np.finfo(np.float32).eps)
    p = np.maximum(rng.dirichlet(concentration + counts, 40_000), 1e-35)
    p = p[(p[:, -1] > last) | (rng.random(40_000) < 0.1)][:4000]
    p[:, -1] = np.maximum(p[:, -1], last * (1 - p[:, 0]))
    truth = special.gammaln([10, 0.4, 7.1, 2.1]).sum() - special.gammaln([8, 3, 9.4, 0.1, 0.1]).sum()
    return model, {"p": np.float32(p.reshape(*SHAPE, 4))}, truth


def only_successes(rng):
    def model():
        numpyro.sample("k", dist.Binomial(30, numpyro.sample("p", dist.Beta(0.1, 0.1))), obs=30)

    # As in a float32 sampler, whose logit goes on with the density that it had at the last float under 1.
    last = float(np.finfo(np.float32).eps)
    gap = rng.beta(0.1, 30.1, 40_000)
    gap = gap[(gap > last) | (rng.random(40_000) < 0.1)][:4000].reshape(SHAPE)
    return model, {"p": np.float32(1 - np.maximum(gap, last))}, stats.betabinom(30, 0.1, 0.1).logpmf(30)
