"""A sweep of a likelihood's setting gives the exact path's answers from a few passes over the data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

import bise_ppl as bise
from bise_ppl._targets import interpolation
from problems import diagnostic, stat

Y = np.random.default_rng(0).normal(size=1000)
MU = np.float32(np.random.default_rng(1).normal(Y.mean(), len(Y) ** -0.5, (2, 200)))


def model(noise=1.0, shift=0.0, bend=None):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mu + (bend(shift) if bend else shift), noise), obs=Y)


def jump(shift):
    return 0.01 * jnp.floor(100 * shift)


def ripple(shift):
    return 0.01 * jnp.sin(1e4 * shift)


@pytest.mark.parametrize(
    ("noises", "shifts", "bend", "interpolated"),
    [(100, 1, None, True), (30, 20, None, True), (1, 100, jump, False), (1, 100, ripple, False)],
)
def test_the_answers_are_the_exact_ones(monkeypatch, noises, shifts, bend, interpolated):
    used, at = [], interpolation.Interpolant.at
    monkeypatch.setattr(interpolation.Interpolant, "at", lambda *args: used.append(at(*args)) or used[-1])
    grid = {"noise": np.geomspace(1, 0.7, noises), "shift": np.linspace(0.001, 0.0191, shifts)}
    study = bise.sweep(bise.Run.from_draws(model, {"mu": MU}), grid, settings={"bend": bend}, probe=False)
    assert any(each is not None for each in used) == interpolated

    def log_likelihood(mu, noise):
        return stats.norm.logpdf(Y.mean(), mu, noise) * len(Y) - len(Y) * Y.var() / (2 * noise**2)

    mu, moved = MU.ravel().astype(float), np.asarray(bend(grid["shift"])) if bend else grid["shift"]
    log_ratio = log_likelihood(mu + moved[:, None], grid["noise"][:, None, None]) - log_likelihood(mu, 1.0)
    log_total = logsumexp(log_ratio, axis=-1)
    np.testing.assert_allclose(stat(study, "mu"), np.exp(log_ratio - log_total[..., None]) @ mu, atol=2e-5)
    np.testing.assert_allclose(
        diagnostic(study, "log_evidence_ratio"), log_total - np.log(mu.size), atol=2e-3
    )


def test_a_setting_that_bends_the_density_little_gets_few_nodes(monkeypatch):
    fits, next_fit = [], interpolation.Interpolant._next_fit
    monkeypatch.setattr(
        interpolation.Interpolant, "_next_fit", lambda self: fits.append(next_fit(self)) or fits[-1]
    )
    # The log density is a parabola in the shift, and far from one in the noise.
    grid = {"noise": np.geomspace(0.5, 50, 40), "shift": np.linspace(0, 0.02, 20)}
    with pytest.warns(bise.UnreliableWarning):
        bise.sweep(bise.Run.from_draws(model, {"mu": MU}), grid, probe=False, transport=False)
    [fit] = fits
    assert {each.values[-1]: len(each.values) for each in fit.nodes.values()} == {50: 16, 0.02: 4}
