"""Each site of a model gets the role that its author means, however the model is written."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam

from bise_ppl._errors import BiseError
from bise_ppl._model import program
from bise_ppl._model.execute import Spec

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(12, 3)), rng.normal(size=12)
GROUP, SEEN, TIMES = np.arange(12) % 4, np.arange(12) % 3 > 0, np.linspace(0, 1, 12)
CASES = {}


def traced(model, **change):
    """The model's program. Its discrete sites are summed out."""
    with handlers.seed(rng_seed=0), handlers.trace() as trace, handlers.substitute(substitute_fn=any_value):
        model()
    shapes = {
        name: jax.ShapeDtypeStruct(jnp.shape(site["value"]), np.float32)
        for name, site in trace.items()
        if site["type"] == "sample" and not site["is_observed"] and not site["fn"].support.is_discrete
    }
    return program.trace(Spec(model, {}, **change), shapes, False)


def any_value(site):
    if site["type"] == "sample" and isinstance(site["fn"], dist.ImproperUniform):
        return site["fn"].support.feasible_like(jnp.zeros(site["fn"].shape()))
    return None


def roles(**expected):
    """Register a model with the roles of its sites. Those that are left out are top-level priors."""

    def register(model):
        CASES[model.__name__] = model, {name: role.replace("_", " ") for name, role in expected.items()}
        return model

    return register


def normal(name, *shape, scale=1.0):
    return sample(name, dist.Normal(0.0, scale).expand(shape))


def positive(name, *shape):
    return sample(name, dist.HalfNormal(1.0).expand(shape))


def flat(name, *shape):
    return sample(name, dist.ImproperUniform(constraints.real, (), shape))


def observe(mean, sd=1.0):
    sample("y", dist.Normal(mean, sd), obs=Y)


# Non-centring


@roles(z="hierarchy", y="rows")
def varying_intercepts_and_plain_coefficients():
    effects = normal("mu") + jnp.exp(normal("log_tau")) * normal("z", 4)
    observe(X @ normal("b", 3) + effects[GROUP], positive("sigma"))


@roles(z="hierarchy", y="rows")
def varying_slopes_scaled_after_the_lookup():
    observe(positive("tau") * X[:, 0] * normal("z", 4)[GROUP])


@roles(z="hierarchy", y="rows")
def correlated_effects_by_a_cholesky_factor():
    root = positive("scales", 2)[:, None] * sample("root", dist.LKJCholesky(2))
    effects = (root @ normal("z", 2, 4)).T[GROUP]
    observe(effects[:, 0] + effects[:, 1] * X[:, 0])


@roles(z="hierarchy", y="rows")
def gaussian_process():
    kernel = positive("height") * jnp.exp(-(((TIMES[:, None] - TIMES) / positive("length")) ** 2))
    observe(jnp.linalg.cholesky(kernel + np.eye(12)) @ normal("z", 12))


@roles(z="hierarchy", local="hierarchy", y="rows")
def horseshoe():
    observe(X @ (normal("z", 3) * sample("local", dist.HalfCauchy(jnp.ones(3))) * positive("tau")))


@roles(z="hierarchy", y="rows")
def walk_by_a_cumulative_sum():
    observe(normal("start") + jnp.cumsum(normal("z", 12)) * positive("step"))


@roles(z="hierarchy", y="rows")
def autoregression_in_a_scan():
    phi, step = normal("phi"), positive("step")

    def move(last, value):
        now = phi * last + step * sample("z", dist.Normal())
        sample("y", dist.Normal(now, 1.0), obs=value)
        return now, None

    scan(move, 0.0, Y)


@roles(z="hierarchy", y="rows")
def autoregression_scaled_afterwards():
    phi = normal("phi")
    observe(positive("step") * jax.lax.scan(lambda last, z: (phi * last + z,) * 2, 0.0, normal("z", 12))[1])


@roles(field="hierarchy", neighbours="hierarchy", centre="hierarchy", y="rows")
def standard_spatial_field():
    field = flat("field", 4)
    factor("neighbours", -((field[GROUP] - field[GROUP[::-1]]) ** 2).sum())
    sample("centre", dist.Normal(0.0, 0.01), obs=field.sum())
    observe(positive("tau") * field[GROUP])


@roles(theta="hierarchy", theta_decentered="stand-in", y="rows")
def reparameterised():
    tau = positive("tau")
    with handlers.reparam(config={"theta": LocScaleReparam(0)}):
        observe(normal("theta", 4, scale=tau)[GROUP])


@roles(**{f"z{group}": "hierarchy" for group in range(6)}, y="rows")
def standard_draws_in_a_loop():
    mu, tau = normal("mu"), positive("tau")
    observe(jnp.stack([mu + tau * normal(f"z{group}") for group in range(6)]).repeat(2))


@roles(y="rows")
def autoregression_with_numbered_coefficients():
    mu, phi1, phi2 = normal("mu"), normal("phi1"), normal("phi2")
    means = [mu + phi1 * (Y[step - 1] - mu) + phi2 * (Y[step - 2] - mu) for step in range(12)]
    observe(jnp.stack(means))


@roles(y="rows")
def autoregression_with_an_array_of_coefficients():
    mu, phi = normal("mu"), normal("phi", 3)
    observe(jnp.stack([mu + phi @ (lags - mu) for lags in X]))


@roles(y="rows")
def coefficients_over_a_weibull_shape():
    shape = positive("shape")
    sample("y", dist.Weibull(jnp.exp(-X @ normal("b", 3, scale=5.0) / shape), shape), obs=np.exp(Y))


@roles(y="rows")
def neural_network():
    observe(jnp.tanh(jnp.tanh(X @ normal("w1", 3, 5)) @ normal("w2", 5, 5)) @ normal("w3", 5), positive("sd"))


@roles(y="rows")
def coefficients_of_transformed_columns():
    observe(jnp.exp(-positive("decay") * X**2) @ normal("b", 3))


@roles(y="rows")
def standard_draws_with_another_use_too():
    z = normal("z", 4)
    observe((positive("tau") * z + z**2)[GROUP])


@roles(y="rows")
def a_scale_for_each_group():
    observe(0.0, positive("sd", 4)[GROUP])


# Priors that are written in other ways


@roles(y="rows")
def observed_latent_value():
    mu = flat("mu")
    sample("mu_prior", dist.Normal(0.0, 5.0), obs=mu)
    observe(mu)


@roles(level="hierarchy", steps="hierarchy", y="rows")
def observed_differences():
    level = flat("level", 12)
    sample("steps", dist.Normal(0.0, positive("tau")), obs=np.diff(np.eye(12), axis=0) @ level)
    observe(level)


@roles(y="rows")
def factor_on_flat_sites():
    b, sd = flat("b", 3), sample("sd", dist.ImproperUniform(constraints.positive, (), ()))
    factor("log_prior", dist.Normal(0.0, np.array([1.0, 2, 3])).log_prob(b).sum() - jnp.log(sd))
    observe(X @ b, sd)


@roles(theta="hierarchy", pool="hierarchy", y="rows")
def factor_on_flat_effects_in_the_plate_of_the_rows():
    tau, theta = positive("tau"), flat("theta", 12)
    with plate("row", 12):
        factor("pool", dist.Normal(0.0, tau).log_prob(theta))
        observe(theta)


@roles(y="rows")
def penalty_and_constraint():
    b, low, high = normal("b", 3), normal("low"), normal("high")
    factor("penalty", -jnp.abs(b).sum())
    factor("order", jnp.where(low < 0, 0.0, -jnp.inf))
    observe(X @ b + low + high)


@roles(field="hierarchy", neighbours="hierarchy", centre="hierarchy", y="rows")
def spatial_field_that_observes_zeros():
    field = flat("field", 4)
    sample("neighbours", dist.Normal(field[GROUP] - field[GROUP[::-1]]), obs=jnp.zeros(12))
    sample("centre", dist.Normal(field.sum(), 0.004), obs=0.0)
    observe(positive("tau") * field[GROUP])


@roles(z="hierarchy", centre="hierarchy", y="rows")
def standard_draws_that_sum_to_zero():
    z = normal("z", 4)
    sample("centre", dist.Normal(z.mean(), 0.001), obs=0)
    observe(positive("tau") * z[GROUP])


@roles(anchor="ambiguous", total="ambiguous", weighted="ambiguous", y="rows")
def constraints_or_single_data():
    b = normal("b", 3)
    sample("anchor", dist.Normal(b[0], 0.1), obs=0.0)
    sample("total", dist.Normal(b.sum(), 0.1), obs=1.0)
    sample("weighted", dist.Normal(0.0, 0.1), obs=(X[0] * b).sum())
    sample("named_a_constraint", dist.Normal(b[1], 0.1), obs=0.0)
    observe(X @ b)


@roles(arm="rows", total="rows", one_more="rows", change="rows", residuals="rows", y="rows")
def data_that_are_literal_or_zero():
    b, sd = normal("b", 3), positive("sd")
    sample("arm", dist.Binomial(10, logits=b.sum()), obs=0)
    sample("total", dist.Normal(b.sum()), obs=10.0)
    sample("one_more", dist.Normal(b.sum(), sd), obs=0.0)
    sample("change", dist.Normal(normal("mu")), obs=0.0)
    sample("residuals", dist.Normal(Y[::-1] - X @ b), obs=np.zeros(12))
    observe(X @ b, sd)


@roles(total="rows")
def zero_as_the_only_datum():
    sample("total", dist.Normal(normal("b", 3).sum()), obs=0.0)


# Likelihoods


@roles(mean="ambiguous", trials="ambiguous", estimates="ambiguous", log_likelihood="summed", y="rows")
def summary_statistics_of_flat_sites():
    mu, b = flat("mu"), flat("b", 3)
    chance = sample("chance", dist.ImproperUniform(constraints.unit_interval, (), ()))
    factor("mean", -6 * (mu + 2.3) ** 2)
    factor("trials", 97 * jnp.log(chance) + 3 * jnp.log1p(-chance))
    factor("estimates", dist.Normal(b, 0.1).log_prob(1 + X[0]).sum())
    factor("log_likelihood", -6 * (mu - 0.3) ** 2)
    factor("mu_prior", dist.Normal(1.0, 5.0).log_prob(mu))
    observe(chance * mu + X @ b)


@roles(fit="summed")
def summed_factor_with_a_factor_for_its_prior():
    mu = flat("mu")
    factor("belief", -(mu**2))
    factor("fit", dist.Normal(mu).log_prob(Y).sum())


@roles(controls="ambiguous", y="rows")
def summary_statistic_of_one_element():
    b = normal("b", 3)
    factor("controls", dist.Binomial(40, logits=b[0]).log_prob(9))
    factor("centre", dist.Normal(0.0, 0.01).log_prob(b.sum()))
    factor("smooth", -(jnp.diff(b) ** 2).sum())
    observe(X @ b)


@roles(fit="summed")
def sufficient_statistics_alone():
    factor("fit", -6 * (normal("mu") - Y.mean()) ** 2)


@roles(more="ambiguous", y="rows")
def sufficient_statistics_or_a_second_prior():
    mu = normal("mu")
    factor("more", -6 * (mu - 0.3) ** 2)
    observe(mu)


@roles(y="rows", one="rows")
def datum_in_a_branch():
    mu = normal("mu")
    observe(mu)
    cond(mu > 0, *(lambda _, sd=sd: sample("one", dist.Normal(mu, sd), obs=0.5) for sd in (1.0, 2.0)), None)


@roles(first="rows", second="rows")
def residuals_one_by_one():
    mu = normal("mu")
    sample("first", dist.Normal(), obs=Y[0] - mu)
    sample("second", dist.Normal(), obs=Y[1] - mu)


@roles(y="rows", jacobian="row_term")
def box_cox():
    power = positive("power")
    sample("y", dist.Normal(normal("mu")), obs=(np.exp(Y) ** power - 1) / power)
    factor("jacobian", (power - 1) * Y)


@roles(y="rows", tail="row_term")
def censored():
    fn = dist.Normal(X @ flat("b", 3))
    with plate("row", 12):
        sample("y", fn.mask(SEEN), obs=Y)
        factor("tail", jnp.where(SEEN, 0.0, jnp.log(fn.cdf(-1.0))))


@roles(y="rows", tail="rows")
def censored_rows_in_a_plate_of_their_own():
    fn = dist.Normal(normal("mu"))
    with plate("row", 12):
        sample("y", fn, obs=Y)
    with plate("censored", 5):
        factor("tail", jnp.log(fn.cdf(-1.0)))


@roles(missing="imputed", y="rows")
def imputed():
    missing = sample("missing", dist.Normal().expand([12]).mask(False))
    y = jnp.where(SEEN, Y, np.nan)
    sample("y", dist.Normal(normal("mu")), obs=jnp.where(jnp.isnan(y), missing, y))


@roles(missing="imputed", y="rows")
def imputed_by_arithmetic():
    sample("y", dist.Normal(normal("mu")), obs=Y * SEEN + flat("missing", 12) * (1 - SEEN))


@roles(y="rows")
def imputed_by_a_matrix_from_a_proper_prior():
    sample("y", dist.Normal(normal("mu")), obs=Y * SEEN + np.eye(12)[:, ~SEEN] @ normal("missing", 4))


@roles(y="rows")
def shifted_in_some_rows():
    sample("y", dist.Normal(normal("mu")), obs=jnp.where(SEEN, Y, Y - flat("b")))


@roles(y="rows")
def residuals_of_an_autoregression():
    sample("y", dist.Normal(), obs=jnp.asarray(Y).at[1:].add(-normal("phi") * Y[:-1]))


@roles(y_unobserved="imputed", y_observed="rows")
def with_obs_mask():
    mu = normal("mu")
    with plate("row", 12):
        sample("y", dist.Normal(mu), obs=Y, obs_mask=SEEN)


@roles(new="prediction", z="prediction", y="rows")
def predictions():
    mu = normal("mu")
    sample("new", dist.Normal(mu))
    deterministic("others", mu + positive("tau") * normal("z", 3))
    observe(mu)


@roles(y="rows")
def enumerated():
    share = sample("share", dist.Beta(2.0, 2.0))
    with plate("row", 12):
        observe(sample("k", dist.Bernoulli(share), infer={"enumerate": "parallel"}))


@pytest.mark.parametrize("name", CASES)
def test_roles(name):
    model, expected = CASES[name]
    found = {site: role.value for site, role in traced(model).parts.roles.items()}
    assert {site: role for site, role in found.items() if role != "prior"} == expected


@pytest.mark.parametrize("model", [imputed, imputed_by_arithmetic, imputed_by_a_matrix_from_a_proper_prior])
def test_cells_that_latent_values_fill_are_imputed(model):
    np.testing.assert_array_equal(traced(model).parts.imputed["y"], ~SEEN)


@pytest.mark.parametrize("model", [shifted_in_some_rows, residuals_of_an_autoregression, box_cox])
def test_data_that_latent_values_transform_are_not_imputed(model):
    assert not traced(model).parts.imputed


def test_weights_do_not_change_the_account():
    model = censored_rows_in_a_plate_of_their_own
    assert traced(model, row_weights={"tail": np.arange(5.0)}).parts == traced(model).parts


def test_an_ambiguous_factor_is_refused_with_the_way_out():
    with pytest.raises(BiseError, match=r"'more' could be a prior or a likelihood.* powers="):
        traced(sufficient_statistics_or_a_second_prior, powers={"likelihood": 0.5}).density()


@pytest.mark.parametrize(
    ("model", "improper"),
    [
        (observed_latent_value, ()),
        (imputed, ()),
        (with_obs_mask, ()),
        (censored, ("b",)),
        (penalty_and_constraint, ("penalty", "order")),
    ],
)
def test_priors_that_need_not_integrate_to_one(model, improper):
    assert traced(model).parts.improper == improper


def test_a_power_or_a_weight_on_a_site_falls_on_its_whole_rows():
    assert traced(censored, powers={"y": 0.5}).site_powers() == {"y": 0.5, "tail": 0.5}
    assert traced(censored, powers={"y": 0.5, "tail": 2.0}).site_powers() == {"y": 0.5, "tail": 2.0}
    weights = np.arange(12.0)
    one, both = (
        traced(censored, row_weights=dict.fromkeys(sites, weights)) for sites in (["y"], ["y", "tail"])
    )
    assert one.density().keys() == both.density().keys()
