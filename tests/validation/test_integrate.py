"""Folds and targets that free latent values, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
from problems import assert_less, assert_matches, diagnostic
from problems.exact_scores import SHAPE, Counts, Regression, assert_exact, by_folds, by_origins


class Gaussian:
    """A model that is linear in its latent vector `x`, with known covariances."""

    def __init__(self, prior, design, noise):
        self.prior, self.design, self.noise = prior, design, noise
        self.cov = design @ prior @ design.T + noise**2 * np.eye(len(design))
        self.y = np.linalg.cholesky(self.cov) @ np.random.default_rng(0).normal(size=len(design))

    def log_evidence(self, weights):
        kept = np.asarray(weights, bool)
        return stats.multivariate_normal(cov=self.cov[np.ix_(kept, kept)]).logpdf(self.y[kept])

    def predictive(self, out, weights):
        rows = np.arange(len(out))
        return [self.log_evidence(~out | (rows == row)) - self.log_evidence(~out) for row in rows[out]]

    def draws(self):
        gain = np.linalg.solve(self.cov, self.design @ self.prior).T
        cov = self.prior - gain @ self.design @ self.prior
        return np.float32(np.random.default_rng(1).multivariate_normal(gain @ self.y, cov, SHAPE))


def routes(result):
    return set(result["route"].values)


@pytest.mark.parametrize("centred", [True, False])
def test_leave_group_out(centred):
    problem = Regression.random(300, 1, groups=40, centred=centred)
    labels = problem.settings["group"]
    result = bise.cross_validate(problem.run(), folds=labels, transport=False)
    assert routes(result) == {"integrate"}
    assert_exact(result, *by_folds(problem, labels), within=0.05)


def test_sharp_counts_with_a_positive_effect_for_each_row():
    problem = Counts(30, 1)
    problem.y[:3] = 15, 40, 300
    run, rows = problem.run(), np.arange(30)
    result = bise.cross_validate(run, transport=False)
    assert routes(result) == {"integrate"}
    assert_exact(result, *by_folds(problem, rows), within=0.002)
    assert_exact(bise.cross_validate(run, future=5, horizon=2), *by_origins(problem, 5, 2), within=0.002)
    assert_exact(bise.cross_validate(run, folds=rows % 3), *by_folds(problem, rows % 3), within=0.002)


def test_correlated_intercepts_and_slopes():
    group, time, cov = (
        np.repeat(np.arange(12), 5),
        np.tile(np.arange(5.0), 12),
        np.array([[1, 0.3], [0.3, 0.25]]),
    )

    def model():
        u = numpyro.sample("u", dist.MultivariateNormal(jnp.zeros((12, 2)), np.tile(cov, (12, 1, 1))))
        numpyro.sample("y", dist.Normal(u[group, 0] + u[group, 1] * time, 0.5), obs=problem.y)

    design = (np.eye(12)[group, :, None] * np.c_[np.ones(60), time][:, None]).reshape(60, 24)
    problem = Gaussian(np.kron(np.eye(12), cov), design, 0.5)
    run = bise.Run.from_draws(model, {"u": problem.draws().reshape(*SHAPE, 12, 2)}, check=False)
    with jax.numpy_rank_promotion("raise"):
        result = bise.cross_validate(run, folds=group, transport=False)
    assert routes(result) == {"integrate"}
    assert_exact(result, *by_folds(problem, group), within=0.05)


def test_a_row_keeps_its_jacobian_and_both_of_its_effects():
    """Each row is a pair of lognormal values, and each value has an effect of its own."""
    problem = Gaussian(np.eye(16), np.eye(16), 0.3)
    log_y = problem.y.reshape(8, 2)

    def model(y):
        u = numpyro.sample("u", dist.Normal().expand([8, 2]).to_event(2))
        with numpyro.plate("row", 8):
            numpyro.sample("log_y", dist.Normal(u, 0.3).to_event(1), obs=jnp.log(y))
            numpyro.factor("jacobian", -jnp.log(y).sum(axis=1))

    run = bise.Run.from_draws(model, {"u": problem.draws().reshape(*SHAPE, 8, 2)}, {"y": np.exp(log_y)})
    result = bise.cross_validate(run, transport=False, probe=False)
    assert routes(result) == {"integrate"}
    exact = stats.lognorm(np.hypot(1, 0.3)).logpdf(np.exp(log_y)).sum(axis=1)
    assert_exact(result, exact, exact, within=0.01)


def test_the_states_of_a_random_walk_take_turns():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (20,)))
        numpyro.sample("steps", dist.Normal(jnp.append(0.0, x[:-1]), 1.0), obs=x)
        numpyro.sample("y", dist.Normal(x, 0.2), obs=problem.y)

    steps = np.arange(20)
    problem = Gaussian(np.minimum.outer(steps, steps) + 1.0, np.eye(20), 0.2)
    run = bise.Run.from_draws(model, {"x": problem.draws()}, check=False)
    result = bise.cross_validate(run, site="y", transport=False)
    assert routes(result) == {"integrate"}
    assert_exact(result, *by_folds(problem, steps), within=0.05)


@pytest.mark.study
def test_a_sweep_of_folds_gives_the_evidence_without_each_group():
    problem = Regression.random(300, 1, groups=40, centred=False)
    group = problem.settings["group"]
    result = bise.sweep(problem.run(), folds=group, var_names="tau")
    truth = [problem.log_evidence(group != each) - problem.log_evidence() for each in np.unique(group)]
    error = diagnostic(result, "mcse_log_evidence_ratio")
    assert_less(np.abs(diagnostic(result, "log_evidence_ratio") - truth), 4 * error)
    assert_less(error[np.unique(group) == np.bincount(group).argmax()], 0.02)


@pytest.mark.parametrize("how", ["weights", "rows"])
def test_reweight_drops_a_group(how):
    problem = Regression.random(300, 1, groups=40, centred=False)
    group = problem.settings["group"]
    largest = np.bincount(group).argmax()
    kept = group != largest
    rest = {name: problem.settings[name][kept] for name in ("x", "y", "group")}
    change = {"row_weights": {"y": 1.0 * kept}} if how == "weights" else {"settings": rest}
    result = bise.reweight(problem.run(), **change)
    assert diagnostic(result, "route") in ("moment_match", "transport")

    truth = Regression(**problem.settings | rest).draws(1, (1, 100_000))
    for name in ("tau", "u"):
        assert_matches(result, name, truth[name].mean(axis=(0, 1)), within=0.03, truth_error=0.003)
    assert_matches(result, "u", truth["u"].std(axis=(0, 1)), within=0.03, statistic="sd", truth_error=0.003)
    gap = diagnostic(result, "log_evidence_ratio") - problem.log_evidence(kept) + problem.log_evidence()
    assert_less([abs(gap) / 4, 0], diagnostic(result, "mcse_log_evidence_ratio"))
    assert_less(diagnostic(result, "mcse_log_evidence_ratio"), 0.05)
