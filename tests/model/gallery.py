"""Models in NumPyro's many idioms, each with exact draws, a change, and the true means after it."""

from dataclasses import dataclass, field
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, param, plate, prng_key, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import CircularReparam, LocScaleReparam, TransformReparam
from scipy import special, stats
from scipy.stats import norm

from tests.model.truths import SHAPE, Grid, Linear, location, rng, total

Y = np.array([1.2, 0.4, 2.1, 1.6])
COUNTS = np.array([3, 1, 4, 2])
CASES = {}


@dataclass
class Case:
    """`draws` are from `model` at `settings`. `means` are true once the settings `change`."""

    model: object
    draws: dict
    change: dict
    means: dict
    settings: dict = field(default_factory=dict)
    within: float = 0.03
    # The precision to ask for, where weights alone do not reach `within`.
    mcse: float | None = None


def case(make):
    CASES[make.__name__] = make
    return make


def gamma_draws(shape, rate, size=()):
    return np.float32(rng().gamma(shape, 1 / rate, (*SHAPE, *size)))


@case
def nested_plates():
    y = rng(1).normal(1, 1, (2, 3))

    def model(y, scale=1.0):
        with plate("column", 3, dim=-1):
            a = sample("a", dist.Normal(0, scale))
            with plate("row", 2, dim=-2):
                b = sample("b", dist.Normal())
                sample("y", dist.Normal(deterministic("fit", a + b), 1), obs=y)

    design = np.c_[np.tile(np.eye(3), (2, 1)), np.eye(6)]
    old, new = (Linear([scale**2] * 3 + [1] * 6, design, y.ravel()) for scale in (1, 0.7))
    x = old.draws()
    draws = {"a": x[..., :3], "b": x[..., 3:].reshape(*SHAPE, 2, 3)}
    means = {"a": new.mean[:3], "fit": (design @ new.mean).reshape(2, 3)}
    return Case(model, draws, {"scale": 0.7}, means, {"y": y})


@case
def factor_in_float64():
    def model(pull=1.0):
        x = sample("x", dist.Normal())
        factor("quartic", -pull * (x - 1) ** 4)

    old, new = (Grid(lambda x, p=p: norm.logpdf(x) - p * (x - 1) ** 4, (-4, 5)) for p in (1, 3))
    return Case(model, {"x": old.draws(np.float64)}, {"pull": 3.0}, {"x": new.mean})


@case
def scaled_and_masked_data():
    # The masked value is one that the likelihood cannot take.
    y, keep = np.array([3, 1, -1, 2, 6]), np.array([True, True, False, True, False])

    def model(keep, weight=0.5):
        rate = sample("rate", dist.Gamma(2, 1))
        with plate("row", 5), handlers.scale(scale=weight), handlers.mask(mask=keep):
            sample("y", dist.Poisson(rate), obs=y)

    change = {"keep": y >= 0, "weight": 0.6}
    means = {"rate": (2 + 0.6 * 12) / (1 + 0.6 * 4)}
    return Case(model, {"rate": gamma_draws(5, 2.5)}, change, means, {"keep": keep})


@case
def scale_around_a_positive_site():
    # The samplers scale the density of log(rate), so Gamma(a, b) becomes Gamma(w a, w b).
    def model(weight=0.5):
        with handlers.scale(scale=weight):
            rate = sample("rate", dist.Gamma(2, 2))
        sample("y", dist.Poisson(rate), obs=COUNTS)

    return Case(model, {"rate": gamma_draws(11, 5)}, {"weight": 1.5}, {"rate": 13 / 7})


@case
def mask_around_a_positive_site():
    # Masked, the site is flat in log(rate).
    def model(on):
        with plate("unit", 2):
            with handlers.mask(mask=on):
                rate = sample("rate", dist.Gamma(2, 1))
            sample("y", dist.Poisson(4 * rate), obs=np.array([9, 6]))

    draws = {"rate": gamma_draws(np.array([11, 6]), np.array([5, 4]), (2,))}
    change, means = {"on": np.array([True, True])}, {"rate": np.array([11, 8]) / 5}
    return Case(model, draws, change, means, {"on": np.array([True, False])})


@case
def scale_around_cond():
    def model(weight=0.5):
        with handlers.scale(scale=weight):
            rate = cond(
                True,
                lambda _: sample("rate", dist.Gamma(2.0, 2.0)),
                lambda _: sample("rate", dist.Gamma(1.0, 1.0)),
                0,
            )
        sample("y", dist.Poisson(rate), obs=COUNTS)

    return Case(model, {"rate": gamma_draws(11, 5)}, {"weight": 1.5}, {"rate": 13 / 7})


@case
def cond_on_a_latent_value():
    def model(noise=1.0):
        x = sample("x", dist.Normal())
        cond(
            x > 0,
            lambda x: sample("y", dist.Normal(x, noise), obs=0.5),
            lambda x: sample("y", dist.Normal(2 * x, noise), obs=0.5),
            x,
        )

    old, new = (
        Grid(lambda x, s=s: norm.logpdf(x) + norm.logpdf(0.5, np.where(x > 0, x, 2 * x), s), (-6, 6))
        for s in (1, 0.5)
    )
    return Case(model, {"x": old.draws()}, {"noise": 0.5}, {"x": new.mean})


@case
def missing_positive_data():
    y, seen = np.array([2.5, np.nan, 3.0, 4.2]), np.array([True, False, True, True])

    def model(floor=0.0):
        rate = sample("rate", dist.Gamma(8, 8))
        with plate("row", 4):
            shifted = dist.TransformedDistribution(
                dist.Exponential(rate), transforms.AffineTransform(floor, 1.0, constraints.positive)
            )
            sample("y", shifted, obs=y, obs_mask=seen)

    rate = gamma_draws(11, 8 + 9.7)
    missing = np.float32(np.where(seen, 7.0, rng(1).exponential(1 / rate)[..., None]))
    # The new floor lies above the value at which a placeholder is held.
    means = {"rate": 11 / (8 + 9.7 - 3.6), "y": np.where(seen, y, 1.2 + (8 + 9.7 - 3.6) / 10)}
    return Case(model, {"rate": rate, "y_unobserved": missing}, {"floor": 1.2}, means, within=0.1)


@case
def scopes():
    def unit(y, scale):
        with plate("row", len(y)):
            z = sample("z", dist.Normal(0, scale))
            sample("y", dist.Normal(z, 1), obs=y)

    def model(scale=1.0):
        handlers.scope(unit, "left")(Y[:2], scale)
        handlers.scope(unit, "right")(Y[2:], 1.0)

    z = Linear([1] * 4, np.eye(4), Y).draws()
    means = {"left.z": Y[:2] * 0.2, "right.z": Y[2:] / 2}
    return Case(model, {"left/z": z[..., :2], "right/z": z[..., 2:]}, {"scale": 0.5}, means)


@case
def loc_scale_reparam():
    @handlers.reparam(config={"x": LocScaleReparam(0)})
    def model(scale=1.0):
        sample("y", dist.Normal(sample("x", dist.Normal(0, scale)), 2), obs=Y)

    x = location(Y, 1, 2).draws()[..., 0]
    # The stored deterministic site must not be used.
    return Case(model, {"x_decentered": x, "x": x}, {"scale": 1.5}, {"x": location(Y, 1.5, 2).mean[0]})


@case
def partly_centred_reparam():
    def model(noise=2.0):
        with handlers.reparam(config={"x": LocScaleReparam()}):
            x = sample("x", dist.Normal(0, 4))
        sample("y", dist.Normal(x, noise), obs=Y)

    draws = {"x_decentered": location(Y, 4, 2).draws()[..., 0] / 2}
    return Case(model, draws, {"noise": 1.0}, {"x": location(Y, 4, 1).mean[0]})


@case
def transform_reparam():
    def model(loc=0.0):
        prior = dist.TransformedDistribution(dist.Normal(), transforms.AffineTransform(loc, 1.0))
        with handlers.reparam(config={"x": TransformReparam()}):
            x = sample("x", prior)
        sample("y", dist.Normal(x, 2), obs=Y)

    draws = {"x_base": location(Y, 1, 2).draws()[..., 0]}
    return Case(model, draws, {"loc": 0.6}, {"x": location(Y, 1, 2, 0.6).mean[0]})


@case
def circular_reparam():
    @handlers.reparam(config={"angle": CircularReparam()})
    def model(loc=0.5):
        sample("angle", dist.VonMises(loc, 30.0))

    return Case(
        model, {"angle_unwrapped": np.float32(rng().vonmises(0.5, 30, SHAPE))}, {"loc": 0.6}, {"angle": 0.6}
    )


def walk(y, step=1.0, reverse=False, record=False):
    def move(last, value):
        x = sample("x", dist.Normal(last, step))
        if record:
            deterministic("twice", 2 * x)
        sample("y", dist.Normal(x, 1.0), obs=value)
        return x, None

    scan(move, 0.0, y, reverse=reverse)


def walked(y, step=1.0):
    time = np.arange(1, len(y) + 1)
    return Linear(step**2 * np.minimum.outer(time, time), np.eye(len(y)), y)


@case
def random_walk_in_scan():
    return Case(walk, {"x": walked(Y).draws()}, {"step": 0.7}, {"x": walked(Y, 0.7).mean}, {"y": Y})


@case
def reverse_scan():
    # With nothing to recompute, the samplers hand the steps over in the order in which they ran.
    draws, means = {"x": walked(Y[::-1]).draws()}, {"x": walked(Y[::-1], 0.7).mean}
    return Case(walk, draws, {"step": 0.7}, means, {"y": Y, "reverse": True})


@case
def reverse_scan_with_a_deterministic_site():
    draws, mean = {"x": walked(Y[::-1]).draws()[..., ::-1]}, walked(Y[::-1], 0.7).mean[::-1]
    settings = {"y": Y, "reverse": True, "record": True}
    return Case(walk, draws, {"step": 0.7}, {"x": mean, "twice": 2 * mean}, settings, within=0.05)


@case
def scale_around_positive_sites_in_scan():
    def model(weight=1.0):
        def move(_, count):
            sample("y", dist.Poisson(sample("rate", dist.Gamma(2.0, 1.0))), obs=count)
            return None, None

        with handlers.scale(scale=weight):
            scan(move, None, COUNTS)

    draws = {"rate": gamma_draws(2 + COUNTS, 2, (4,))}
    return Case(model, draws, {"weight": 1.5}, {"rate": (2 + COUNTS) / 2})


@case
def float32_carry_with_float64_draws():
    def model(scale=1.0):
        drift = sample("drift", dist.Normal(0, scale))

        def move(level, value):
            sample("y", dist.Normal(level + drift, 3.0), obs=value)
            return level + drift, None

        scan(move, jnp.zeros((), jnp.float32), Y)

    old, new = (Linear([s**2], np.arange(1, 5)[:, None], Y, 3) for s in (1, 0.4))
    return Case(model, {"drift": old.draws(np.float64)[..., 0]}, {"scale": 0.4}, {"drift": new.mean[0]})


@case
def improper_priors_with_integer_bounds():
    def model(y):
        rate = sample("rate", dist.ImproperUniform(constraints.greater_than(0), (), ()))
        x = sample("x", dist.Normal().mask(False))
        sample("count", dist.Poisson(rate), obs=y)
        sample("y", dist.Normal(x, 1), obs=1.0)

    draws = {"rate": gamma_draws(11, 4), "x": np.float32(rng(1).normal(1, 1, SHAPE))}
    return Case(model, draws, {"y": np.r_[COUNTS, 5]}, {"rate": 16 / 5, "x": 1.0}, {"y": COUNTS})


@case
def support_from_a_setting():
    def model(low=0):
        sample("y", dist.Normal(sample("x", dist.TruncatedNormal(0, 2, low=low)), 2), obs=Y)

    old, new = (
        Grid(lambda x: norm.logpdf(x, 0, 2) + total(lambda y: norm.logpdf(y, x, 2), Y), (low, 8))
        for low in (0, 1)
    )
    return Case(model, {"x": old.draws()}, {"low": 1}, {"x": new.mean})


@case
def support_from_another_site():
    def model(part=1.0):
        top = sample("top", dist.Gamma(4, 2))
        sample("x", dist.Uniform(0, part * top))

    top = gamma_draws(4, 2)
    draws = {"top": top, "x": np.float32(top * rng(1).uniform(size=SHAPE))}
    return Case(model, draws, {"part": 0.6}, {"top": 2.0, "x": 0.6})


@case
def simplex_stored_to_five_digits():
    def model(alpha=1.0):
        sample("y", dist.Multinomial(10, sample("p", dist.Dirichlet(jnp.full(4, alpha)))), obs=COUNTS)

    draws = {"p": rng().dirichlet(1 + COUNTS, SHAPE).round(5)}
    return Case(model, draws, {"alpha": 3.0}, {"p": (3 + COUNTS) / 22}, within=0.003)


@case
def ordered_cutpoints():
    def model(scale=1.0):
        cuts = sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
        factor("prior", dist.Normal(0, scale).log_prob(cuts))

    means = {"cuts": np.array([-0.7, 0.7]) / np.sqrt(np.pi)}
    return Case(model, {"cuts": np.sort(np.float32(rng().normal(size=(*SHAPE, 2))))}, {"scale": 0.7}, means)


@case
def cholesky_from_float32_in_float64():
    y = np.array([[1.0, 0.8], [-0.6, -1.1], [0.2, 0.9]])

    def model(eta=2.0):
        chol = sample("chol", dist.LKJCholesky(2, eta))
        sample("y", dist.MultivariateNormal(jnp.zeros(2), scale_tril=chol), obs=y)

    def log_density(r, eta):
        squares = total(lambda v: v @ v - 2 * r * v[0] * v[1], y)
        return (eta - 1 - len(y) / 2) * np.log1p(-(r**2)) - squares / (2 * (1 - r**2))

    old, new = (Grid(lambda r, eta=eta: log_density(r, eta), (-1, 1)) for eta in (2, 5))
    r = old.draws()
    chol = np.stack([1 + 0 * r, 0 * r, r, np.sqrt(1 - r**2)], -1).reshape(*SHAPE, 2, 2)
    mean = [[1, 0], [new.mean, new.p @ np.sqrt(1 - new.points[0] ** 2)]]
    return Case(model, {"chol": np.float64(chol)}, {"eta": 5.0}, {"chol": np.array(mean)})


@case
def zero_sum_effects():
    def model(scale=1.0):
        sample("y", dist.Normal(sample("effect", dist.ZeroSumNormal(scale, (4,))), 1), obs=Y)

    x = Linear([1] * 4, np.eye(4), Y).draws()
    draws = {"effect": np.float64(x - x.mean(axis=-1, keepdims=True))}
    return Case(model, draws, {"scale": 0.5}, {"effect": 0.2 * (Y - Y.mean())})


def censored_data():
    ends = np.array([[-np.inf, 0.5], [1.0, 2.0], [1.5, np.inf]])
    left, right = np.isinf(ends).T

    def model(shape=2.0):
        rate = sample("rate", dist.Gamma(shape, 1))
        sample("y", dist.IntervalCensoredDistribution(dist.Exponential(rate), left, right), obs=ends)

    def log_density(r, shape):
        chances = total(lambda end: np.log(np.exp(-r * max(end[0], 0)) - np.exp(-r * end[1])), ends)
        return stats.gamma.logpdf(r, shape) + chances

    old, new = (Grid(lambda r, a=a: log_density(r, a), (0, 10)) for a in (2, 2.5))
    return Case(model, {"rate": old.draws()}, {"shape": 2.5}, {"rate": new.mean})


def mixture(y, weight=0.5):
    loc = sample("loc", dist.Normal(1, 1))
    with plate("row", len(y)):
        z = sample("z", dist.Bernoulli(weight), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(z * loc, 1), obs=y)


def mixed(y, weight=0.5):
    def log_density(loc):
        each = total(lambda v: np.log(weight * norm.pdf(v, loc) + (1 - weight) * norm.pdf(v)), y)
        return norm.logpdf(loc, 1) + each

    return Grid(log_density, (-6, 8))


if hasattr(dist, "IntervalCensoredDistribution"):  # NumPyro 0.19 lacks it.
    case(censored_data)


@case
def enumerated_mixture():
    y = np.r_[Y, -0.5]
    return Case(
        mixture, {"loc": mixed(Y).draws()}, {"weight": 0.8, "y": y}, {"loc": mixed(y, 0.8).mean}, {"y": Y}
    )


@case
def enumerated_hmm_in_scan():
    def model(stay=0.5):
        loc = sample("loc", dist.Normal(1, 1))
        moves = jnp.array([[stay, 1 - stay], [1 - stay, stay]])

        def move(state, value):
            state = sample("state", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(state * loc, 1), obs=value)
            return state, None

        scan(move, 0, Y)

    def log_density(loc, stay):
        paths = [
            np.log(np.where(np.diff(np.r_[0, path]), 1 - stay, stay)).sum()
            + norm.logpdf(Y, np.outer(loc, path)).sum(axis=1)
            for path in product((0, 1), repeat=4)
        ]
        return norm.logpdf(loc, 1) + special.logsumexp(paths, axis=0)

    old, new = (Grid(lambda loc, stay=stay: log_density(loc, stay), (-6, 8)) for stay in (0.5, 0.95))
    return Case(model, {"loc": old.draws()}, {"stay": 0.95}, {"loc": new.mean}, within=0.04, mcse=0.04)


@case
def sampled_discrete_sites():
    old, new = mixed(Y), mixed(Y, 0.65)

    def chance(loc, weight):
        return special.expit(special.logit(weight) + norm.logpdf(Y, loc[..., None]) - norm.logpdf(Y))

    loc = old.draws()
    draws = {"loc": loc, "z": np.int32(rng(1).uniform(size=(*SHAPE, 4)) < chance(loc, 0.5))}
    means = {"loc": new.mean, "z": new.p @ chance(new.points[0], 0.65)}
    return Case(mixture, draws, {"weight": 0.65}, means, {"y": Y})


@case
def param_site_and_prng_key():
    def model(scale=1.0):
        noise = param("noise", 2.0, constraint=constraints.positive)
        loc = jax.random.normal(prng_key())
        sample("y", dist.Normal(sample("x", dist.Normal(loc, scale)), noise), obs=Y)

    loc = float(jax.random.normal(jax.random.key(0)))
    draws = {"x": location(Y, 1, 2, loc).draws()[..., 0]}
    return Case(model, draws, {"scale": 0.5}, {"x": location(Y, 0.5, 2, loc).mean[0]})
