"""SVI runs of neural networks, whose params are trees of their libraries' own classes."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib import module
from numpyro.infer import SVI, Trace_ELBO, autoguide

import bise_ppl as bise

# Three steps of SVI make a poor guide, which must be just as poor once it is loaded.
pytestmark = pytest.mark.filterwarnings("ignore::bise_ppl.UnreliableWarning")

X = np.float32([[-1.0], [0.0], [2.0]])
PRIOR = dist.Normal()


def flax_network(random):
    linear = pytest.importorskip("flax.linen").Dense(1)
    if random:
        return lambda: module.random_flax_module("net", linear, {"bias": PRIOR}, input_shape=(1,))
    return lambda: module.flax_module("net", linear, input_shape=(1,))


def nnx_network(random):
    # NNX imports private names of JAX, so a new JAX can be out before a Flax that it can import.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    linear = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    if random:
        return lambda: module.random_nnx_module("net", linear, {"bias": PRIOR})
    return lambda: module.nnx_module("net", linear)


def equinox_network(random):
    mlp = pytest.importorskip("equinox").nn.MLP(1, 1, 2, 1, key=jax.random.key(0))
    if random:
        return lambda: jax.vmap(module.random_eqx_module("net", mlp, {"layers.1.bias": PRIOR}))
    return lambda: jax.vmap(module.eqx_module("net", mlp))


def model_of(network):
    def model(scale=1.0):
        shift = numpyro.sample("shift", dist.Normal(0.0, scale))
        numpyro.sample("y", dist.Normal(network()(X) + shift), obs=X)

    return model


def run_of(model, guide):
    svi = SVI(model, guide, numpyro.optim.SGD(0.05), Trace_ELBO())
    return bise.Run.from_svi(svi, svi.run(jax.random.key(0), 3, progress_bar=False), num_draws=200)


def assert_same_answer(saved, loaded):
    xr.testing.assert_identical(
        *(bise.reweight(run, {"scale": 0.9}, probe=False, transport=False) for run in (saved, loaded))
    )


@pytest.mark.parametrize(
    ("network", "random"),
    [(flax_network, True), (nnx_network, True), (equinox_network, True), (equinox_network, False)],
)
def test_a_network_in_the_model_keeps_what_it_learned(network, random, tmp_path):
    model = model_of(network(random))
    run = run_of(model, autoguide.AutoNormal(model))
    bise.save(run, tmp_path / "run.nc")
    assert_same_answer(run, bise.load(tmp_path / "run.nc", model))


def test_a_network_in_the_guide_comes_back_with_the_guide(tmp_path):
    network = equinox_network(False)

    def model(scale=1.0):
        numpyro.sample("b", dist.Normal(numpyro.sample("a", dist.Normal(0.0, scale))))

    def guide(scale=1.0):
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("b", dist.Normal(network()(a.reshape(1, 1))[0, 0]))

    run = run_of(model, guide)
    bise.save(run, tmp_path / "run.nc")
    assert_same_answer(run, bise.load(tmp_path / "run.nc", model, guide=guide))
