"""`estimate` against the paper's formulas, written out with SciPy's densities."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from bise_ppl import estimate, estimate_array
from bise_ppl._errors import BiseError, UnreliableWarning
from bise_ppl.core.estimators import METHODS

rng = np.random.default_rng(0)
THETAS = rng.uniform(-1, 1, 1000)
ACTIONS = rng.normal(THETAS)
PAYMENTS = np.sin(ACTIONS)
DATA = (THETAS, ACTIONS, PAYMENTS)


def normal(theta):
    return dist.Normal(theta, 1.0)


def formula(method, r, q, d, c=0.0):
    if method in ("standard", "normalized", "mixture"):
        q = np.ones_like(r)
    if method in ("standard", "balanced"):
        return c + (r * q) @ (d - c) / q.sum()
    return (r * q) @ d / (r * q).sum()


def ratio_and_kappa(theta, thetas=THETAS, actions=ACTIONS):
    return stats.norm.pdf(actions, theta) / stats.norm.pdf(actions, thetas), np.exp((theta - thetas) ** 2)


def default_estimate(theta):
    r, kappa = ratio_and_kappa(theta)
    return formula("normalized_balanced", r, 1 / kappa, PAYMENTS)


@pytest.mark.parametrize("method", METHODS)
def test_each_equation_holds_to_the_digit(method):
    grid, c = [-0.3, 0.4], np.array([0.3, -0.4])
    d = np.stack([PAYMENTS, np.cos(ACTIONS)], axis=1)
    result = estimate(normal, grid, THETAS, ACTIONS, d, method=method, baseline=c, payment_bound=2)
    assert result["estimate"].dims == ("theta", "payment")
    for theta in grid:
        r, kappa = ratio_and_kappa(theta)
        if method == "mixture":
            r = stats.norm.pdf(ACTIONS, theta) / stats.norm.pdf(ACTIONS[:, None], THETAS).mean(1)
        size = 1000**2 / kappa.sum() if method in ("standard", "normalized") else (1 / kappa).sum()
        row = result.sel(theta=theta)
        np.testing.assert_allclose(row["estimate"], formula(method, r, 1 / kappa, d, c), rtol=1e-11)
        np.testing.assert_allclose([row["ess"], row["mse_bound"]], [size, 2.5**2 / size], rtol=1e-11)


def test_one_theta_gives_scalars_and_the_bound_defaults_to_the_largest_payment():
    result = estimate(normal, 0.2, list(THETAS), ACTIONS, 3 * PAYMENTS)
    assert not result.sizes
    assert result["reliable"]
    assert result["estimate"].item() == pytest.approx(3 * default_estimate(0.2), rel=1e-11)
    assert (result["mse_bound"] * result["ess"]).item() == pytest.approx(9 * (PAYMENTS**2).max())
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("exp", [jnp.exp, math.exp], ids=["traced", "python"])
def test_any_balance(exp):
    thetas = THETAS.round(1)
    result = estimate(
        normal, 0.2, thetas, *DATA[1:], method="balanced", balance=lambda a, b: exp(-abs(a - b))
    )
    (r, kappa), q = ratio_and_kappa(0.2, thetas), np.exp(-abs(0.2 - thetas))
    assert result["estimate"].item() == pytest.approx(formula("balanced", r, q, PAYMENTS), rel=1e-11)
    assert result["ess"].item() == pytest.approx(q.sum() ** 2 / (kappa @ q**2), rel=1e-11)


def test_a_family_that_jax_cannot_trace_and_a_mixture_of_repeated_sources():
    thetas = THETAS.round()
    result = estimate(lambda theta: normal(float(theta)), 0.2, thetas, *DATA[1:], method="mixture")
    r = stats.norm.pdf(ACTIONS, 0.2) / stats.norm.pdf(ACTIONS[:, None], thetas).mean(1)
    assert result["estimate"].item() == pytest.approx(r @ PAYMENTS / r.sum(), rel=1e-11)


def test_a_changed_closure_is_not_served_stale_code():
    offset = np.zeros(2)

    def family(theta):
        return normal(theta * (1 + jnp.sum(offset)))

    before = estimate(family, 0.2, *DATA)["ess"].item()
    offset = np.full(2, 0.25)
    after = estimate(family, 0.2, *DATA)["ess"].item()
    assert [before, after] == pytest.approx([np.exp(-((s * (0.2 - THETAS)) ** 2)).sum() for s in (1, 1.5)])


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="JAX 0.7 cannot compile a float32 draw in float64")
def test_a_seeded_family_keeps_its_float32_meaning():
    def noise():
        return jax.random.uniform(jax.random.key(0))

    result = estimate(lambda theta: normal(theta + noise()), 0.2, THETAS, ACTIONS + float(noise()), PAYMENTS)
    assert result["estimate"].item() == pytest.approx(default_estimate(0.2), rel=1e-4)


def test_vector_theta_and_multivariate_actions():
    rng, cov = np.random.default_rng(1), np.array([[1.0, 0.5], [0.5, 2.0]])
    thetas, theta = rng.uniform(-1, 1, (1000, 2)), np.array([0.2, -0.1])
    actions = thetas + rng.multivariate_normal([0, 0], cov, 1000)
    result = estimate(lambda loc: dist.MultivariateNormal(loc, cov), theta, thetas, actions, actions.prod(1))
    noise, gap = stats.multivariate_normal(cov=cov), theta - thetas
    r, q = (
        noise.pdf(actions - theta) / noise.pdf(actions - thetas),
        np.exp(-(gap @ np.linalg.inv(cov) * gap).sum(1)),
    )
    assert result["estimate"].item() == pytest.approx(formula("normalized_balanced", r, q, actions.prod(1)))


def test_a_transform_built_inside_the_family_keeps_the_closed_form():
    def family(theta):
        return dist.TransformedDistribution(normal(theta), dist.transforms.AffineTransform(jnp.ones(()), 2.0))

    result = estimate(family, 0.2, THETAS, 1 + 2 * ACTIONS, PAYMENTS)
    assert result["estimate"].item() == pytest.approx(default_estimate(0.2), rel=1e-11)


def test_discrete_actions():
    rng = np.random.default_rng(2)
    rates = rng.uniform(1, 9, 20_000)
    counts = rng.poisson(rates)
    result = estimate(dist.Poisson, 3.0, rates, counts, counts == 2)
    assert abs(result["estimate"] - stats.poisson.pmf(2, 3)) < 4 * result["mcse"] < 0.025


def test_numerical_kappa():
    rng = np.random.default_rng(3)
    thetas = rng.uniform(-10, 10, 3000)
    actions = thetas + rng.standard_cauchy(3000)
    result = estimate(dist.Cauchy, 1.0, thetas, actions, actions > 0)
    assert result["ess"].item() == pytest.approx((1 / (1 + (1 - thetas) ** 2 / 2)).sum(), rel=1e-5)
    assert abs(result["estimate"] - 0.75) < 4 * result["mcse"] < 0.08


@pytest.mark.parametrize("method", METHODS)
def test_sixty_standard_deviations_give_no_nan(method):
    d = np.stack([PAYMENTS, np.cos(ACTIONS)], axis=1)
    with pytest.warns(UnreliableWarning, match="1 of 2 targets .* theta = 60") as caught:
        result = estimate(
            normal, [0.0, 60], THETAS, ACTIONS, d, method=method, baseline=[0, 0], payment_bound=2
        )
    assert len(caught) == 1
    assert np.isfinite(result["estimate"]).all()
    assert not np.isnan(result[["mcse", "ess", "mse_bound"]].to_dataarray()).any()
    assert result["reliable"].values.tolist() == [True, False]


def test_distant_samples_change_nothing():
    far = np.where(np.arange(1000) < 300, 0, 60)
    result = estimate(normal, 0.2, THETAS + far, ACTIONS + far, PAYMENTS)
    r, kappa = ratio_and_kappa(0.2, THETAS[:300], ACTIONS[:300])
    assert result["estimate"].item() == pytest.approx(
        formula("normalized_balanced", r, 1 / kappa, PAYMENTS[:300])
    )


def test_infinite_kappa_gives_no_weight_and_the_result_says_when_none_is_left():
    widths = np.repeat([1.0, 3.0], 500)
    actions = np.random.default_rng(4).uniform(0, widths)
    with pytest.warns(UnreliableWarning, match="no sample is left"):
        result = estimate(lambda width: dist.Uniform(0, width), [2.0, 4.0], widths, actions, actions)
    covered, uncovered = result.sel(theta=2), result.sel(theta=4)
    assert covered["estimate"].item() == pytest.approx(actions[(widths == 3) & (actions < 2)].mean())
    assert covered["ess"].item() == pytest.approx(500 * 2 / 3)
    assert np.isnan(uncovered["estimate"])
    assert [uncovered[name].item() for name in ("ess", "mse_bound", "reliable", "reason")] == [
        0,
        np.inf,
        False,
        "no sample is left",
    ]


def scaled(scale):
    return dist.Normal(0.0, scale)


def with_entry(values, value):
    return np.where(np.arange(len(values)) == 7, value, values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "balance"}, "Did you mean 'balanced'"),
        ({"family": dist.Normal()}, "`family` must be a function"),
        ({"family": lambda theta: theta}, "must return a NumPyro distribution"),
        ({"family": lambda theta, state: None}, "only if, `states` is given"),
        (
            {"family": lambda theta: normal(theta * np.ones(3))},
            r"shape \(3,\), but one action has shape \(\)",
        ),
        ({"theta": np.zeros((2, 2))}, r"`theta` has shape \(2, 2\)"),
        ({"theta": []}, "empty grid"),
        ({"theta": {"loc": 0.0}}, "structure of `thetas`"),
        ({"thetas": THETAS[1:]}, "`thetas` has shape .* 1000 actions"),
        ({"actions": []}, "one or more samples"),
        ({"payments": with_entry(PAYMENTS, np.nan)}, "`payments` is not finite at index 7"),
        ({"payments": ["a"] * 1000}, "`payments` must be an array of real numbers"),
        ({"baseline": [0, 1]}, "`baseline` has shape"),
        ({"payment_bound": 0.5}, "a payment has norm"),
        ({"balance": lambda a, b: 1 + abs(a - b)}, "`balance` is not between 0 and 1"),
        ({"family": scaled, "theta": -1.0, "thetas": THETAS + 2}, "invalid parameter.* theta = -1"),
        ({"family": scaled, "thetas": with_entry(THETAS + 2, -1)}, "invalid parameter at sample 7"),
        ({"family": dist.Exponential, "thetas": THETAS + 2}, "under its own θ_i"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"family": normal, "theta": 0.2, "thetas": THETAS, "actions": ACTIONS, "payments": PAYMENTS}
    with pytest.raises(BiseError, match=message):
        estimate(**arguments | change)


def test_estimate_under_jit_points_to_the_array_form():
    with pytest.raises(BiseError, match="Use `estimate_array`"):
        jax.jit(lambda theta: estimate(normal, theta, *DATA))(0.0)


def test_the_array_form_passes_through_jit_vmap_and_grad():
    grid = np.array([-0.3, 0.4])
    value_and_slope = jax.value_and_grad(lambda theta: estimate_array(normal, theta, *DATA).estimate)
    values, slopes = jax.jit(jax.vmap(value_and_slope))(grid)
    np.testing.assert_allclose(values, [default_estimate(theta) for theta in grid], rtol=1e-4)
    differences = [(default_estimate(theta + 1e-6) - default_estimate(theta - 1e-6)) / 2e-6 for theta in grid]
    np.testing.assert_allclose(slopes, differences, rtol=1e-4)


def test_the_array_form_has_a_gradient_beside_infinite_kappa_and_nan_for_bad_values():
    scales = np.repeat([0.1, 1.2], 20_000)
    actions = np.random.default_rng(5).normal(0, scales)
    value_and_slope = jax.jit(
        jax.value_and_grad(lambda scale: estimate_array(scaled, scale, scales, actions, actions**2).estimate)
    )
    np.testing.assert_allclose(value_and_slope(1.0), [1, 2], rtol=0.04)
    assert np.isnan(value_and_slope(-1.0)[0])
