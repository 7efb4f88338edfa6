"""Runs, a pool and each kind of result, as the release that introduced format 2 saved them.

`format_2/release` was written by running this file with the package of commit 1dfcfe5. Never write it again:
it stands for the files that users hold.
"""

import sys
from pathlib import Path
from urllib.parse import unquote

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import MCMC, NUTS
from scipy import stats

import bise_ppl as bise
from bise_ppl._model import density
from bise_ppl._model.execute import Spec
from bise_ppl._runs.adapters.recording import Recording

FOLDER = Path(__file__).parent / "format_2" / "release"
Y = np.array([0.3, 1.9, 0.8, 1.4, 1.1, 0.2])
SCALES = [0.7, 1.0, 1.4, 2.0]


def model(y, scale=2.0):
    mu = numpyro.sample("mu", dist.Normal(0.0, scale))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def in_parts():
    """A non-centred effect and a censored row, which the release took for sites like any other."""
    tau = numpyro.sample("tau", dist.HalfNormal(2.0))
    z = numpyro.sample("z", dist.Normal().expand([3]))
    with numpyro.plate("row", 3):
        numpyro.sample("y", dist.Normal(tau * z), obs=Y[:3])
        numpyro.factor("censored", np.array([0, 0, 1]) * jax.scipy.stats.norm.logcdf(tau * z))


def imputed():
    mu, missing = numpyro.sample("mu", dist.Normal()), numpyro.sample("missing", dist.Normal().mask(False))
    numpyro.sample("y", dist.Normal(mu), obs=jax.numpy.asarray(Y).at[0].set(missing))


def write_changed(folder):
    rng = np.random.default_rng(0)
    draws = {"tau": rng.uniform(0.5, 1, (2, 20)), "z": rng.normal(size=(2, 20, 3))}
    spec = Spec(in_parts, {}, powers={"prior": 0.5, "y": 0.8}, row_weights={"y": np.array([1.0, 0.0, 2.0])})
    bise.save(bise.Run(Recording(spec, draws, "transport")), folder / "changed.nc")
    draws = {name: rng.normal(size=(2, 20)) for name in ("mu", "missing")}
    bise.save(bise.Run.from_draws(imputed, draws), folder / "imputed.nc")


def mean_at(scale):
    return Y.sum() / (len(Y) + np.asarray(scale) ** -2.0)


def average(sweep):
    return bise.combine(sweep, "scale", weights="evidence")


def write(folder):
    folder.mkdir(parents=True)
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500, num_chains=2, chain_method="vectorized")
    mcmc.run(jax.random.key(0), Y)
    weighted = bise.update(mcmc, priors={"mu": dist.Normal(0.0, 1.0)}, row_weights={"y": np.ones(len(Y))})
    sweep = bise.sweep(mcmc, {"scale": SCALES}, base={}, groups="posterior")
    objects = {
        "run": mcmc,
        "updated": weighted,
        "pool": [mcmc, bise.Run.from_prior(model, {"y": Y}, num_draws=200)],
        "reweight": bise.reweight(mcmc, {"scale": 1.0}),
        "sweep": sweep,
        "expect": bise.expect(mcmc, lambda draw: draw["mu"] > 1, grid={"scale": [0.01, 1.0]}),
        "combine": average(sweep),
        "tipping_point": bise.tipping_point(sweep, "mu", 0.85),
        "empirical_bayes": bise.empirical_bayes(sweep),
        "sensitivity": bise.sensitivity(mcmc),
        "derivatives": bise.derivatives(mcmc, wrt="scale"),
        "influence": bise.influence(mcmc),
        "loo": bise.cross_validate(mcmc),
        "folds": bise.cross_validate(mcmc, folds=list("aabbcc")),
        "future": bise.cross_validate(mcmc, future=3),
        "evidence": bise.evidence(mcmc),
    }
    for name, obj in objects.items():
        bise.save(obj, folder / f"{name}.nc")
    write_changed(folder)


RESULTS = {
    "reweight": ["plot_forest", "plot_densities"],
    "sweep": ["plot_sweep", "plot_evidence", "plot_forest"],
    "expect": ["plot_sweep"],
    "combine": ["plot_forest", "plot_densities"],
    "tipping_point": [],
    "empirical_bayes": [],
    "sensitivity": [],
    "derivatives": ["plot_ranking"],
    "influence": ["plot_ranking"],
    "loo": ["plot_folds"],
    "folds": ["plot_folds"],
    "future": ["plot_folds"],
    "evidence": [],
}


@pytest.mark.parametrize(("name", "scale"), [("run", 2.0), ("updated", 1.0), ("pool", 2.0)])
def test_runs_give_their_posteriors(name, scale):
    result = bise.reweight(bise.load(FOLDER / f"{name}.nc", model), probe=False, transport=False)
    mean, mcse = result["summary"]["mu"].sel(statistic=["mean", "mcse_mean"]).values
    assert result["diagnostics"]["reliable"]
    assert abs(mean - mean_at(scale)) < 4 * mcse < 0.12


def test_a_changed_run_keeps_the_density_of_its_draws(tmp_path):
    assert bise.load(FOLDER / "imputed.nc", imputed).shape == (2, 20)
    stored = bise.load(FOLDER / "changed.nc", in_parts)
    bise.save(stored, tmp_path / "again.nc")
    tau, z = stored.flat["tau"], stored.flat["z"]
    prior = stats.halfnorm.logpdf(tau, scale=2) + stats.norm.logpdf(z).sum(axis=1)
    rows = stats.norm.logpdf(Y[:3], tau[:, None] * z) @ [1, 0, 2]
    truth = 0.5 * prior + 0.8 * rows + stats.norm.logcdf(tau * z[:, 2])
    for run in (stored, bise.load(tmp_path / "again.nc", in_parts)):
        np.testing.assert_allclose(density.log_density(run.density, {}, run.flat, 2e9), truth, 1e-5)


@pytest.mark.parametrize("name", RESULTS)
def test_results_open_whole_and_still_report_and_plot(name, capsys):
    result = bise.load(FOLDER / f"{name}.nc")
    with xr.open_datatree(FOLDER / f"{name}.nc") as stored:
        for node in (node for node in stored.subtree if node.path != "/bise_arrays"):
            loaded = result if node.is_root else result[node.path]
            for variable, values in node.variables.items():
                np.testing.assert_array_equal(
                    loaded[unquote(variable)].values.tolist(), values.values.tolist()
                )
    bise.report(result)
    assert capsys.readouterr().out
    assert len(bise.table(result))
    for plot in RESULTS[name]:
        getattr(bise, plot)(result)
        plt.close("all")


def test_stored_evidence_is_read_and_flagged_as_unchecked():
    sweep = bise.load(FOLDER / "sweep.nc")
    for call, name in [(bise.empirical_bayes, "empirical_bayes"), (average, "combine")]:
        with pytest.warns(bise.UnreliableWarning, match="did not record"):
            found, stored = call(sweep), bise.load(FOLDER / f"{name}.nc")
        path = "scale" if name == "empirical_bayes" else "summary/mu"
        np.testing.assert_allclose(found[path], stored[path], atol=0.003)
    assert not found["diagnostics"]["reliable"]
    assert bise.combine(sweep, "scale")["diagnostics"]["reliable"]
    with pytest.raises(bise.BiseError, match="not normalised"):
        bise.empirical_bayes(
            sweep.map_over_datasets(lambda group: group.rename(scale="replicate") if group else group)
        )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
