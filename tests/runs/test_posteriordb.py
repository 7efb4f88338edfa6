"""Stan's draws at a changed prior. benchmarks/posteriordb.py holds all four against NUTS refits."""

import numpy as np
import pytest

import bise_ppl as bise
from problems import Schools, assert_matches, posteriordb

pytestmark = pytest.mark.skipif(not posteriordb.FOLDER.exists(), reason="needs the draws of posteriordb")


def reweighted(name):
    return bise.reweight(posteriordb.stan_run(name), posteriordb.CASES[name][2], probe=False)


def test_eight_schools_agrees_with_quadrature():
    result = reweighted("eight_schools")
    for site, truth in Schools(2.0).mean.items():
        assert_matches(result, site, truth, within=0.07)


def test_kilpisjarvi_agrees_with_quadrature():
    data = posteriordb.data_of("kilpisjarvi") | posteriordb.CASES["kilpisjarvi"][2]
    design = np.stack([np.ones_like(data["x"]), data["x"]], axis=1)
    centre, spread = (
        np.array([data["pmualpha"], data["pmubeta"]]),
        np.array([data["psalpha"], data["psbeta"]]),
    )
    left, singular, right = np.linalg.svd(design * spread)
    residual, sigma = left.T @ (data["y"] - design @ centre), np.linspace(0.5, 2.5, 2001)
    variance = np.pad(singular**2, (0, len(residual) - 2)) + sigma[:, None] ** 2
    mass = np.exp(-0.5 * (residual**2 / variance + np.log(variance)).sum(axis=1))
    mass /= mass.sum()
    alpha, beta = centre + spread * (mass @ (singular * residual[:2] / variance[:, :2]) @ right)
    result = reweighted("kilpisjarvi")
    for site, truth, within in [
        ("alpha", alpha, 0.5),
        ("beta", beta, 1.3e-4),
        ("sigma", mass @ sigma, 0.002),
    ]:
        assert_matches(result, site, truth, within=within)


@pytest.mark.parametrize("name", ["garch", "gp"])
def test_the_others_agree_with_a_grid(name):
    """Their posteriors have few dimensions, so a sum over a grid in NumPy gives the means."""
    data = posteriordb.data_of(name)
    grid, log_mass = (garch_grid if name == "garch" else gp_grid)(**data)
    mass = np.exp(log_mass - log_mass.max())
    result = reweighted(name)
    for site, values in grid.items():
        assert_matches(result, site, mass @ values / mass.sum(), within=0.02)


def midpoints(count, *ranges):
    axes = [low + (high - low) * (np.arange(count) + 0.5) / count for low, high in ranges]
    return [axis.ravel() for axis in np.meshgrid(*axes)]


def garch_grid(y, sigma1):
    mu, alpha0, alpha1, share = midpoints(24, (4.4, 5.7), (0, 4.5), (0, 1), (0, 1))
    beta1, variance, log_mass = share * (1 - alpha1), sigma1**2, np.log(1 - alpha1) - 1.5 * alpha0
    for value in y:
        log_mass -= 0.5 * ((value - mu) ** 2 / variance + np.log(variance))
        variance = alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance
    return {"mu": mu, "alpha0": alpha0, "alpha1": alpha1, "beta1": beta1}, log_mass


def gp_grid(x, y):
    rho, alpha, sigma = midpoints(26, (1, 13), (0, 6.5), (0, 5))
    kernel = np.exp(-((x[:, None] - x) ** 2) / (2 * rho[:, None, None] ** 2))
    covariance = alpha[:, None, None] ** 2 * kernel + sigma[:, None, None] * np.eye(len(x))
    log_mass = -0.5 * (np.linalg.inv(covariance) @ y @ y + np.linalg.slogdet(covariance)[1])
    log_mass += 24 * np.log(rho) - 4.5 * rho - 0.5 * (alpha / 1.5) ** 2 - 0.5 * sigma**2
    return {"rho": rho, "alpha": alpha, "sigma": sigma}, log_mass
