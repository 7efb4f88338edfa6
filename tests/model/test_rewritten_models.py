"""The same model, written in another way, gets the same answers from every call.

Each form is given the same exact draws. So the answers that come from weights must agree to rounding, and
those of the plain form are held to a quadrature.
"""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import bise_ppl as bise
from problems import assert_less, stat

GROUPS, EACH, SCALE, SHAPE = 6, 4, 2.0, (4, 1000)
LOG_Y = np.random.default_rng(0).normal(0.5, 0.8, (GROUPS, EACH))
Y = np.exp(LOG_Y)
WEIGHTS = np.random.default_rng(1).uniform(0.8, 1.2, Y.shape)
HALVES = np.arange(Y.size).reshape(Y.shape) % 12
# Two more columns, which hold no data.
IS_DATUM = np.broadcast_to(np.arange(EACH + 2) < EACH, (GROUPS, EACH + 2))


class Exact:
    """log y ~ N(theta, 1 / weights), theta ~ N(mu, tau), mu ~ N(0, scale) and tau ~ Gamma(8, 20)."""

    def __init__(self, scale=SCALE, weights=1.0, prior_power=1.0):
        self.tau = np.linspace(0.02, 1.6, 1500)
        weights = np.broadcast_to(weights, Y.shape)
        self.counts, self.sums = weights.sum(1), (weights * LOG_Y).sum(1)
        means, variance = self.sums / self.counts, self.tau[:, None] ** 2 + 1 / self.counts
        self.precision = prior_power / scale**2 + (1 / variance).sum(1)
        self.mu = (means / variance).sum(1) / self.precision
        log_joint = prior_power * stats.gamma.logpdf(self.tau, 8, scale=1 / 20)
        log_joint += stats.norm.logpdf(means, 0, np.sqrt(variance)).sum(1)
        log_joint += self.mu**2 * self.precision / 2 - np.log(scale**2 * self.precision) / 2
        within = weights * (stats.norm.logpdf(LOG_Y, means[:, None]) - LOG_Y)
        log_joint += within.sum() + np.log(2 * np.pi / self.counts).sum() / 2
        self.p = special.softmax(log_joint)
        self.log_evidence = special.logsumexp(log_joint) + np.log(self.tau[1] - self.tau[0])
        self.means = np.array([self.p @ self.mu, self.p @ self.tau])

    def draws(self):
        rng = np.random.default_rng(2)
        at = rng.choice(len(self.p), SHAPE, p=self.p)
        tau, mu = self.tau[at], rng.normal(self.mu[at], self.precision[at] ** -0.5)
        precision = self.counts + tau[..., None] ** -2
        theta = rng.normal((self.sums + (mu / tau**2)[..., None]) / precision, precision**-0.5)
        return {"mu": mu, "tau": tau, "theta": theta}


def top_level(scale):
    return sample("mu", dist.Normal(0.0, scale)), sample("tau", dist.Gamma(8.0, 20.0))


def effects(scale):
    return sample("theta", dist.Normal(*top_level(scale)).expand([GROUPS]))


def observe(theta):
    with plate("group", GROUPS, dim=-2), plate("row", EACH):
        sample("y", dist.LogNormal(theta[:, None]), obs=Y)


def plain(scale=SCALE):
    observe(effects(scale))


def non_centred_by_hand(scale=SCALE):
    mu, tau = top_level(scale)
    observe(deterministic("theta", mu + tau * sample("z", dist.Normal().expand([GROUPS]))))


def reparameterised(scale=SCALE):
    handlers.reparam(plain, {"theta": LocScaleReparam(0)})(scale)


def one_event(scale=SCALE):
    sample("y", dist.LogNormal(effects(scale)[:, None]).expand(Y.shape).to_event(2), obs=Y)


def transposed(scale=SCALE):
    sample("y", dist.LogNormal(effects(scale)[None]), obs=Y.T)


def padded(scale=SCALE):
    y = np.pad(Y, [(0, 0), (0, 2)], constant_values=np.nan)
    fn = dist.LogNormal(effects(scale)[:, None], validate_args=False)
    sample("y", fn.mask(np.array(IS_DATUM)), obs=y)


def imputed(scale=SCALE):
    theta = effects(scale)
    missing = sample("missing", dist.ImproperUniform(constraints.positive, (GROUPS, 2), ()))
    sample("y", dist.LogNormal(theta[:, None]), obs=jnp.concatenate([Y, missing], axis=1))


def imputed_by_arithmetic(scale=SCALE):
    theta = effects(scale)
    missing = sample("missing", dist.ImproperUniform(constraints.positive, (GROUPS, 2), ()))
    y = np.pad(Y, [(0, 0), (0, 2)]) + missing @ np.eye(EACH + 2)[EACH:]
    sample("y", dist.LogNormal(theta[:, None]), obs=y)


def with_a_jacobian(scale=SCALE):
    theta = effects(scale)
    with plate("group", GROUPS, dim=-2), plate("row", EACH):
        sample("y", dist.Normal(theta[:, None]), obs=LOG_Y)
        factor("jacobian", -LOG_Y)


def priors_as_observed_sites(scale=SCALE):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    sample("mu_prior", dist.Normal(0.0, scale), obs=mu)
    theta = sample("theta", dist.Normal().expand([GROUPS]).mask(False))
    sample("pool", dist.Normal(mu, sample("tau", dist.Gamma(8.0, 20.0))), obs=theta)
    observe(theta)


def hierarchy_that_observes_zeros(scale=SCALE):
    mu, tau = top_level(scale)
    theta = sample("theta", dist.ImproperUniform(constraints.real, (GROUPS,), ()))
    sample("pool", dist.Normal(theta - mu, tau), obs=np.zeros(GROUPS))
    observe(theta)


def all_in_factors(scale=SCALE):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    factor("mu_prior", dist.Normal(0.0, scale).log_prob(mu))
    theta = sample("theta", dist.Normal(mu, sample("tau", dist.Gamma(8.0, 20.0))).expand([GROUPS]))
    factor("y", dist.LogNormal(theta[:, None]).log_prob(Y))


def draws_for(model):
    draws = Exact().draws()
    if model in (non_centred_by_hand, reparameterised):
        z = (draws.pop("theta") - draws["mu"][..., None]) / draws["tau"][..., None]
        draws["z" if model is non_centred_by_hand else "theta_decentered"] = z
    if model in (imputed, imputed_by_arithmetic):
        draws["missing"] = np.random.default_rng(3).lognormal(
            draws["theta"][..., None], 1, (*SHAPE, GROUPS, 2)
        )
    return draws


def laid_out(model, by_cell):
    """An array with a value for each datum, in the shape that `model` gives its rows."""
    if model in (padded, imputed, imputed_by_arithmetic):
        return np.pad(by_cell, [(0, 0), (0, 2)], constant_values=1)
    return by_cell.T if model is transposed else by_cell


def in_plain_order(model, by_row):
    return by_row.reshape(EACH, GROUPS).T.ravel() if model is transposed else by_row


@functools.cache
def run_of(model):
    return bise.Pool(bise.Run.from_draws(model, draws_for(model)))


@functools.cache
def answers(model):
    """The numbers of the main calls for mu and tau, each with its errors if it has any."""
    run, found = run_of(model), {}
    names = ["mu", "tau"]
    changes = {
        "setting": {"settings": {"scale": 0.7}},
        "prior": {"powers": {"prior": 1.5}},
        "likelihood": {"powers": {"likelihood": 1.2}},
        "weights": {"row_weights": {"y": laid_out(model, WEIGHTS)}},
    }
    for name, change in changes.items():
        result = bise.reweight(run, **change, var_names=names, probe=False)
        assert result["diagnostics"]["reliable"]
        found[name] = np.array([[stat(result, site, s) for site in names] for s in ("mean", "mcse_mean")])
    found["sensitivity"] = bise.sensitivity(run, var_names=names, probe=False)[names].to_dataarray().values

    scores = bise.cross_validate(run, probe=False)
    assert scores["reliable"].all()
    found["loo"] = np.array(
        [in_plain_order(model, scores[name].values) for name in ("elpd_i", "mcse_elpd_i")]
    )
    found["loo totals"] = np.array([scores[name] for name in ("elpd", "se", "p")])
    scores = bise.cross_validate(run, folds=laid_out(model, HALVES), probe=False)
    found["folds"] = np.array([scores["elpd_fold"], scores["mcse_elpd_fold"]])
    without = bise.sweep(run, folds=laid_out(model, HALVES), var_names="mu", probe=False)
    found["without folds"] = np.array([stat(without, "mu"), stat(without, "mu", "mcse_mean")])
    shifts = bise.influence(run, var_names="mu", probe=False)["mu"].sel(statistic=["derivative", "shift"])
    found["influence"] = np.sort(shifts.values, axis=0)

    evidence = bise.evidence(run)
    assert evidence["reliable"]
    return found, float(evidence["log_evidence"]), float(evidence["mcse_log_evidence"])


@functools.cache
def more_answers(model):
    """The numbers of the other calls."""
    run, unprobed = run_of(model), {"probe": False}
    chance = bise.expect(run, lambda draw: draw["mu"] > 0.5, {"scale": 0.7}, **unprobed)
    slope = bise.derivatives(run, wrt="scale", var_names="mu", **unprobed)
    ahead = bise.cross_validate(run, future=EACH - 1, time=0 if model is transposed else 1, **unprobed)
    tipping = bise.tipping_rows(run, "mu", Exact().means[0] - 0.03, **unprobed)
    return {
        "expect": stat(chance, "value"),
        "derivatives": slope["mu"].sel(statistic="derivative").values,
        "future": ahead["elpd_fold"].values,
        "tipping_rows": tipping["value"].values,
    }


def assert_near(found, truth, within):
    value, error = found
    assert_less(error, within)
    assert_less(np.abs(value - truth), 4 * error)


def test_the_plain_form_agrees_with_quadrature():
    found, *evidence = answers(plain)
    whole = Exact().log_evidence
    assert_near(evidence, whole, 0.03)
    assert_near(found["setting"], Exact(scale=0.7).means, 0.01)
    assert_near(found["prior"], Exact(prior_power=1.5).means, 0.01)
    assert_near(found["likelihood"], Exact(weights=1.2).means, 0.01)
    assert_near(found["weights"], Exact(weights=WEIGHTS).means, 0.01)
    rows = [Exact(weights=np.arange(Y.size).reshape(Y.shape) != row) for row in range(Y.size)]
    assert_near(found["loo"], [whole - each.log_evidence for each in rows], 0.02)
    folds = [Exact(weights=fold != HALVES) for fold in range(12)]
    assert_near(found["folds"], [whole - each.log_evidence for each in folds], 0.03)
    assert_near(found["without folds"], [each.means[0] for each in folds], 0.01)


EVERY_TIME = (non_centred_by_hand, imputed, with_a_jacobian)
IN_THE_STUDIES = (
    reparameterised,
    one_event,
    transposed,
    padded,
    imputed_by_arithmetic,
    priors_as_observed_sites,
    hierarchy_that_observes_zeros,
    all_in_factors,
)


def assert_same(ours, theirs):
    for call, numbers in theirs.items():
        found = ours[call]
        if call not in ("sensitivity", "loo totals", "influence"):
            # An error allows for the run's autocorrelation, which is estimated in the form's own coordinates.
            np.testing.assert_allclose(found[1], numbers[1], rtol=0.2, err_msg=call)
            found, numbers = found[0], numbers[0]
        np.testing.assert_allclose(found, numbers, rtol=1e-3, atol=1e-5, err_msg=call)


@pytest.mark.parametrize(
    "model", [*EVERY_TIME, *(pytest.param(model, marks=pytest.mark.study) for model in IN_THE_STUDIES)]
)
def test_another_form_gets_the_same_answers(model):
    found, *evidence = answers(model)
    assert_same(found, answers(plain)[0])
    assert_near(evidence, Exact().log_evidence, 0.05)


@pytest.mark.study
@pytest.mark.parametrize("model", [*EVERY_TIME, *IN_THE_STUDIES])
def test_another_form_gets_the_same_answers_from_the_other_calls(model):
    for call, numbers in more_answers(plain).items():
        np.testing.assert_allclose(more_answers(model)[call], numbers, rtol=1e-3, err_msg=call)


def test_a_new_prior_is_not_multiplied_by_a_joint_prior_in_silence():
    def model():
        a, b = (sample(name, dist.ImproperUniform(constraints.positive, (), ())) for name in "ab")
        factor("prior", -2.5 * jnp.log(a + b))
        sample("k", dist.BetaBinomial(a, b, 10), obs=np.array([3, 5, 4]))

    draws = dict(zip("ab", np.random.default_rng(0).gamma(3, size=(2, *SHAPE)), strict=True))
    with pytest.raises(bise.BiseError, match="'prior' may hold its real prior"):
        bise.reweight(bise.Run.from_draws(model, draws, check=False), priors={"a": dist.Gamma(2.0, 1.0)})


def test_a_new_prior_replaces_the_prior_wherever_it_is_written():
    observed, factors = run_of(priors_as_observed_sites), run_of(all_in_factors)
    change = {"priors": {"mu": dist.Normal(0.0, 0.7)}, "var_names": "mu", "probe": False}
    with pytest.raises(bise.BiseError, match=r"'mu_prior' may hold its real prior.* powers="):
        bise.reweight(factors, **change)
    for result in (
        bise.reweight(observed, **change),
        bise.reweight(factors, **change, powers={"mu_prior": 0}),
    ):
        np.testing.assert_allclose(stat(result, "mu"), answers(plain)[0]["setting"][0, 0], rtol=1e-3)


@pytest.mark.parametrize("model", [imputed, with_a_jacobian])
def test_the_groups_for_arviz_hold_whole_rows_and_no_imputed_values(model):
    result = bise.reweight(run_of(model), groups=["log_likelihood", "observed_data"], probe=False)
    truth = stats.norm.logpdf(LOG_Y, result["posterior"]["theta"].values[..., None]) - LOG_Y
    found = result["log_likelihood"]["y"].values
    np.testing.assert_allclose(found[..., :EACH], truth, rtol=1e-6, atol=1e-6)
    assert not found[..., EACH:].any()
    assert np.isnan(result["observed_data"]["y"].values).sum() == found[0, 0, :, EACH:].size


# A mixture of two known components, in which each of 10 people answers twice.
ANSWERS = np.random.default_rng(4).normal(np.arange(10)[:, None] % 2 * 2.0, 1, (10, 2))
SHARES = np.linspace(0, 1, 4001)[1:-1]
COMPONENTS = np.array([stats.norm.logpdf(ANSWERS, mean).sum(1) for mean in (0, 2)])
ROWS = np.logaddexp(np.log1p(-SHARES[:, None]) + COMPONENTS[0], np.log(SHARES[:, None]) + COMPONENTS[1])
JOINT = ROWS.sum(1) + stats.beta.logpdf(SHARES, 3, 3)


def same_family():
    share = sample("share", dist.Beta(3.0, 3.0))
    components = dist.Normal(np.array([[0.0, 0], [2, 2]])).to_event(1)
    sample(
        "y", dist.MixtureSameFamily(dist.Categorical(jnp.stack([1 - share, share])), components), obs=ANSWERS
    )


def enumerated_with_a_plate_inside():
    share = sample("share", dist.Beta(3.0, 3.0))
    with plate("person", 10, dim=-2):
        kind = sample("kind", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        with plate("question", 2):
            sample("y", dist.Normal(2.0 * kind), obs=ANSWERS)


def enumerated_with_two_sites():
    share = sample("share", dist.Beta(3.0, 3.0))
    with plate("person", 10):
        kind = sample("kind", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        sample("first", dist.Normal(2.0 * kind), obs=ANSWERS[:, 0])
        sample("second", dist.Normal(2.0 * kind), obs=ANSWERS[:, 1])


@pytest.mark.parametrize("model", [same_family, enumerated_with_a_plate_inside, enumerated_with_two_sites])
def test_a_mixture_has_a_row_for_each_person_however_it_is_written(model):
    draws = np.random.default_rng(5).choice(SHARES, SHAPE, p=special.softmax(JOINT))
    run = bise.Run.from_draws(model, {"share": draws})
    scores = bise.cross_validate(run, probe=False)
    truth = special.logsumexp(JOINT) - special.logsumexp(JOINT[:, None] - ROWS, axis=0)
    assert_near((scores["elpd_i"].values, scores["mcse_elpd_i"].values), truth, 0.01)

    weights = np.array([0, 0, 2, 0.5, 1, 1, 1, 1, 1, 1])
    by_site = {
        same_family: {"y": weights},
        enumerated_with_a_plate_inside: {"y": weights[:, None]},
        enumerated_with_two_sites: {"first": weights, "second": weights},
    }
    result = bise.reweight(run, row_weights=by_site[model], probe=False)
    mean = special.softmax(JOINT + ROWS @ (weights - 1)) @ SHARES
    assert_near((stat(result, "share"), stat(result, "share", "mcse_mean")), mean, 0.01)

    result = bise.reweight(run, powers={"likelihood": 0.5}, probe=False)
    mean = special.softmax(JOINT - ROWS.sum(1) / 2) @ SHARES
    assert_near((stat(result, "share"), stat(result, "share", "mcse_mean")), mean, 0.01)

    found = bise.sweep(run, folds="rows", probe=False)
    means = SHARES @ special.softmax(JOINT[:, None] - ROWS, axis=0)
    assert_near((stat(found, "share"), stat(found, "share", "mcse_mean")), means, 0.01)
