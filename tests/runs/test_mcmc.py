"""One kernel of each family: those that store an energy, the ensembles, and those made of blocks."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import AIES, HMC, HMCECS, MCMC, NUTS, SA, DiscreteHMCGibbs

import bise_ppl as bise
from bise_ppl._runs.health.symptoms import Symptom
from problems import assert_matches

KEY = jax.random.key(0)


def model(y, scale=1.0):
    x = numpyro.sample("x", dist.Normal(0.0, scale))
    numpyro.sample("y", dist.Normal(x, 1.0), obs=y)


def sampler(kernel, **options):
    return MCMC(kernel, **{"num_warmup": 300, "num_samples": 3000, "progress_bar": False} | options)


def assert_right(mcmc, centre=0.0):
    result = bise.reweight(mcmc, {"scale": 0.5}, probe=False)
    assert_matches(result, "x", (4 * centre + 1) / 5, within=0.025)


def test_a_thinned_run_keeps_its_random_param_and_later_changes_are_flagged():
    outside = {"shift": 0.0}

    def shifted(y, scale=1.0):
        centre = numpyro.param("centre", jax.random.normal)
        x = numpyro.sample("x", dist.Normal(numpyro.deterministic("used", centre), scale))
        numpyro.sample("y", dist.Normal(x + outside["shift"], 1.0), obs=y)

    y = np.ones(1, np.float32)
    mcmc = sampler(NUTS(shifted), num_chains=2, chain_method="vectorized", thinning=2, jit_model_args=True)
    mcmc.run(KEY, y)
    mcmc.post_warmup_state = mcmc.last_state
    assert_right(mcmc, float(mcmc.get_samples()["used"][0]))
    outside["shift"] = 0.1
    assert bise.Run.from_mcmc(mcmc).health.mismatched
    outside["shift"] = 0.0
    y += 0.1
    with pytest.warns(bise.UnreliableWarning, match="not their model's"):
        bise.reweight(mcmc, probe=False, transport=False)


def test_draws_that_a_postprocess_fn_changed_are_flagged():
    mcmc = sampler(SA(model), num_samples=20000, postprocess_fn=lambda draw: {"x": 2 * draw["x"]})
    mcmc.run(KEY, 1.0)
    assert bise.Run.from_mcmc(mcmc).health.mismatched


def test_an_ensemble_is_refused_after_warm_up_and_right_after_its_run():
    mcmc = sampler(AIES(model), num_chains=10, chain_method="vectorized")
    mcmc.warmup(KEY, 1.0, collect_warmup=True)
    with pytest.raises(bise.BiseError, match="only warmed up"):
        bise.Run.from_mcmc(mcmc)
    mcmc.run(jax.random.split(KEY, 10), 1.0)
    assert_right(mcmc)
    assert "divergen" not in str(bise.Run.from_mcmc(mcmc).health)


def test_a_gibbs_kernel_is_right_and_a_dropped_site_is_refused():
    def mixed(y, scale=1.0):
        numpyro.sample("c", dist.Bernoulli(0.3))
        model(y, scale)

    mcmc = sampler(DiscreteHMCGibbs(HMC(mixed, trajectory_length=1.0)))
    mcmc.run(KEY, 1.0)
    assert_right(mcmc)
    assert Symptom.DIVERGENCES_UNRECORDED in bise.Run.from_mcmc(mcmc, max_divergences=0.02).health.symptoms
    # What extra_fields=("~z.x",) does, without a second compilation.
    del mcmc.get_samples(group_by_chain=True)["x"]
    with pytest.raises(bise.BiseError, match=r"latent site 'x'.*extra_fields"):
        bise.Run.from_mcmc(mcmc)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (NUTS(model), "has not run"),
        (NUTS(potential_fn=lambda x: x**2), r"potential_fn.*from_draws"),
        (HMCECS(NUTS(model)), r"subsampled.*NUTS"),
    ],
)
def test_what_is_no_posterior_of_a_model_is_refused(kernel, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.Run.from_mcmc(sampler(kernel))
