"""Random linear-normal models, written in a random mix of NumPyro's idioms, and asked in every way."""

import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import bise_ppl as bise

PRIORS = ("plate", "event", "joint", "lognormal")
LIKELIHOODS = ("plate", "event", "factor", "scan", "masked", "scaled")
CHANGES = ("prior_sd", "noise", "loc", "power", "prior", "rows", "row_weights", "element")


def model_of(prior, likelihood):
    """`b ~ N(loc, prior_sd)` and `y ~ N(x b, noise)`, in the idioms named."""

    def model(x, y, loc, prior_sd, noise):
        size = x.shape[1]
        if prior == "plate":
            with numpyro.plate("column", size):
                b = numpyro.sample("b", dist.Normal(loc, prior_sd))
        elif prior == "event":
            b = numpyro.sample("b", dist.Normal(loc, prior_sd).expand([size]).to_event(1))
        elif prior == "joint":
            b = numpyro.sample("b", dist.MultivariateNormal(jnp.full(size, loc), prior_sd**2 * jnp.eye(size)))
        else:
            b = jnp.log(numpyro.sample("b", dist.LogNormal(loc, prior_sd).expand([size])))
        numpyro.deterministic("total", b.sum())
        fn = dist.Normal(x @ b, noise)
        if likelihood == "factor":
            numpyro.factor("y", fn.log_prob(y))
        elif likelihood == "scan":
            scan(
                lambda _, row: (0, numpyro.sample("y", dist.Normal(row[0] @ b, noise), obs=row[1])), 0, (x, y)
            )
        elif likelihood == "event":
            numpyro.sample("y", fn.to_event(1), obs=y)
        else:
            handler = {
                "masked": handlers.mask(mask=np.arange(len(y)) != 1),
                "scaled": handlers.scale(scale=0.5),
            }
            with numpyro.plate("row", len(y)), handler.get(likelihood, handlers.scale(scale=1.0)):
                numpyro.sample("y", fn, obs=y)

    return model


@dataclass(frozen=True)
class Exact:
    """The same model as numbers: each coefficient's prior, and a weight on each row's log density."""

    x: np.ndarray
    y: np.ndarray
    loc: np.ndarray
    prior_sd: np.ndarray
    noise: float
    weights: np.ndarray

    def posterior(self):
        precision = np.diag(self.prior_sd**-2) + self.x.T * self.weights @ self.x / self.noise**2
        covariance = np.linalg.inv(precision)
        mean = covariance @ (self.loc / self.prior_sd**2 + self.x.T @ (self.weights * self.y) / self.noise**2)
        return stats.multivariate_normal(mean, covariance)

    def log_evidence(self):
        b = (posterior := self.posterior()).mean
        log_joint = self.weights @ stats.norm.logpdf(self.y, self.x @ b, self.noise)
        return log_joint + stats.norm.logpdf(b, self.loc, self.prior_sd).sum() - posterior.logpdf(b)


def _change(kind, factor, exact, prior, rng):
    """The arguments of `reweight` for a change of about the size `factor`, and the numbers it means."""
    family = dist.LogNormal if prior == "lognormal" else dist.Normal
    if kind in ("prior_sd", "noise", "loc"):
        value = getattr(exact, kind) * factor
        return {"settings": {kind: float(np.ravel(value)[0])}}, replace(exact, **{kind: value})
    if kind == "power":
        return {"powers": {"likelihood": factor}}, replace(exact, weights=factor * exact.weights)
    if kind == "rows":
        kept = {name: getattr(exact, name)[:-2] for name in ("x", "y", "weights")}
        return {"settings": {"x": kept["x"], "y": kept["y"]}}, replace(exact, **kept)
    if kind == "row_weights":
        weights = rng.choice([0.0, 1.0, 1.0, 1.0, 1.0, 1.0, factor], len(exact.y))
        return {"row_weights": {"y": weights}}, replace(exact, weights=weights * exact.weights)
    whole = kind == "prior" or prior == "joint"
    sd = exact.prior_sd * np.where(whole | (np.arange(len(exact.loc)) == 0), factor, 1.0)
    return {"priors": {"b" if whole else "b[0]": family(exact.loc[0], sd[0])}}, replace(exact, prior_sd=sd)


def _numbers(result):
    mean, error = (result["summary"]["total"].sel(statistic=name) for name in ("mean", "mcse_mean"))
    evidence = [result["diagnostics"][name] for name in ("log_evidence_ratio", "mcse_log_evidence_ratio")]
    return np.array([np.ravel(each)[-1] for each in (mean, error, *evidence)])


def one_case(number, seed, folder, client=None):
    """How many errors a case is from the truth, and the most by which another way of asking differs."""
    rng = np.random.default_rng([seed, number])
    prior, likelihood, kind = (str(rng.choice(each)) for each in (PRIORS, LIKELIHOODS, CHANGES))
    rows, size = int(rng.choice([12, 30])), int(rng.choice([1, 3]))
    x, y = rng.normal(size=(rows, size)), rng.normal(size=rows)
    weights = {"masked": np.arange(rows) != 1, "scaled": 0.5}.get(likelihood, 1.0) * np.ones(rows)
    exact = Exact(x, y, np.full(size, 0.3), np.full(size, 0.5), 1.5, weights)
    draws = exact.posterior().rvs((4, 1000), random_state=rng).reshape(4, 1000, size)
    draws = (np.exp(draws) if prior == "lognormal" else draws).astype(rng.choice(["f4", "f8"]))
    model = model_of(prior, likelihood)
    run = bise.Run.from_draws(
        model, {"b": draws}, {"x": x, "y": y, "loc": 0.3, "prior_sd": 0.5, "noise": 1.5}
    )
    change, target = _change(kind, float(np.exp(rng.uniform(-0.3, 0.3))), exact, prior, rng)

    result = bise.reweight(run, **change)
    bise.save(run, folder / "run.nc")
    options = {"probe": False, "progress_bar": False}
    if kind in ("prior_sd", "noise", "loc"):
        # More than a few values, so that the setting is traced.
        swept = {"grid": {kind: np.linspace(1.1, 1, 12) * change["settings"][kind]}}
    else:
        swept = {"alternatives": {"changed": change}}
    others = [
        bise.sweep(run, **swept, **options),
        bise.reweight(bise.load(folder / "run.nc", model), **change, probe=False),
        *([bise.sweep(run, **swept, **options, client=client)] if client else []),
    ]
    mean, error, evidence, evidence_error = numbers = _numbers(result)
    return {
        "case": f"{prior} prior, {likelihood} likelihood, {kind}",
        "reliable": bool(result["diagnostics"]["reliable"]),
        "mean": (mean - target.posterior().mean.sum()) / error,
        "evidence": (evidence - target.log_evidence() + exact.log_evidence())
        / np.hypot(evidence_error, 1e-5),
        "disagreement": np.max([np.abs(_numbers(other) - numbers) for other in others]),
    }


def study(cases, seed, client=None):
    """A row for each case."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        return pd.DataFrame([one_case(number, seed, Path(folder), client) for number in range(cases)])
