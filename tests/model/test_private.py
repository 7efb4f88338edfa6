"""What the package assumes of NumPyro's private names, and of the density that its samplers use."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, param, plate, prng_key, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.funsor import config_enumerate, enum
from numpyro.infer import HMC, MCMC
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import initialize_model
from numpyro.primitives import Messenger

import bise_ppl as bise
from bise_ppl._model import private
from tests.model.gallery import CASES, COUNTS, Y, walk


def traced(model, *args, **kwargs):
    return handlers.trace(handlers.seed(model, 0)).get_trace(*args, **kwargs)


def test_scan_step_counts_steps_as_they_run():
    def step_number(site):
        return None if site["name"] != "x" else 1.0 * private.scan_step(site)

    model = handlers.substitute(walk, substitute_fn=step_number)
    assert traced(model, Y)["x"]["value"].tolist() == [0, 1, 2, 3]
    assert traced(model, Y, reverse=True)["x"]["value"].tolist() == [3, 2, 1, 0]
    assert private.scan_step(traced(lambda: sample("x", dist.Normal()))["x"]) is None


def test_control_flow_is_told_apart():
    kinds = []

    class Watch(Messenger):
        def process_message(self, msg):
            if msg["type"] == "control_flow":
                kinds.append(private.flow_kind(msg))

    def model():
        sample("outside", dist.Normal())
        handlers.scope(walk, "a")(Y)
        handlers.scope(walk, "b")(Y, reverse=True)
        cond(True, *[lambda _: sample("c", dist.Normal())] * 2, 0)

    trace = traced(Watch(model))
    assert kinds == ["scan", "reverse scan", "cond"]
    assert [name for name, site in trace.items() if not private.left_control_flow(site)] == ["outside"]


@pytest.mark.parametrize(
    "beside",
    [
        lambda: None,
        lambda: deterministic("one", 1.0),
        lambda: sample("u", dist.Uniform(0.0, jnp.ones(2))),
        lambda: sample("u", dist.Uniform(0.0, jnp.ones(2)).to_event(1)),
    ],
)
def test_replays_says_in_which_order_a_reverse_scan_is_handed_over(beside):
    def model():
        beside()
        walk(Y, reverse=True)

    info = initialize_model(jax.random.key(0), model, validate_grad=False)
    position = info.param_info.z
    order = -1 if private.replays(traced(model)) else 1
    np.testing.assert_array_equal(info.postprocess_fn(position)["x"], position["x"][::order])


def test_an_enumerated_scan_copies_its_first_step():
    model = enum(config_enumerate(CASES["enumerated_hmm_in_scan"]().model), -1)
    names = [name for name, site in traced(model).items() if site["type"] == "sample"]
    assert [name for name in names if not private.is_markov_copy(name)] == ["loc", "state", "y"]
    assert len(names) == 5


def test_masks_are_read_through_every_wrapper():
    rows, columns = np.array([[True], [False]]), np.array([True, False, True])
    fn = dist.Normal().expand([2, 3]).mask(rows).mask(columns).expand([4, 2, 3])
    on = np.asarray(fn.log_prob(jnp.zeros((4, 2, 3))) != 0)
    np.testing.assert_array_equal(private.array_mask(fn), on)
    np.testing.assert_array_equal(np.broadcast_to(private.elements_on(fn.to_event(1)), on.shape), on)
    assert private.array_mask(dist.Normal().mask(False)) is None
    assert private.elements_on(dist.Normal().mask(False)) is False
    assert private.elements_on(dist.Normal()) is True


def everything(counts, *, weight):
    """The idioms under which the samplers' density is not the product of the sites' own."""
    noise = param("noise", lambda key: 1 + jax.random.uniform(key))
    with handlers.scale(scale=weight):
        rate = sample("rate", dist.HalfNormal())
        top = cond(True, *[lambda _: sample("top", dist.HalfNormal(3.0))] * 2, 0)
        scan(
            lambda _, count: (None, sample("step", dist.HalfNormal(count * rate))), None, counts, reverse=True
        )
    with plate("row", 4):
        with handlers.mask(mask=COUNTS > 1):
            level = sample("level", dist.LogNormal(jax.random.normal(prng_key())))
        sample("y", dist.Normal(jnp.log(level), noise), obs=Y)
        sample("z", dist.Uniform(0, 3 + top), obs=Y, obs_mask=COUNTS > 1)


def short_run(kernel, *args, **kwargs):
    mcmc = MCMC(kernel, num_warmup=0, num_samples=10, progress_bar=False)
    assert not private.has_run(mcmc)
    mcmc.run(jax.random.key(1), *args, **kwargs)
    assert private.has_run(mcmc)
    return mcmc


def test_the_energy_of_a_real_run_is_ours():
    counts = COUNTS + 1.0
    mcmc = short_run(
        HMC(everything, step_size=0.1, num_steps=1, trajectory_length=None, adapt_step_size=False),
        counts,
        weight=0.5,
    )
    args, kwargs = private.arguments(mcmc)
    assert args[0] is counts
    assert kwargs == {"weight": 0.5}
    assert not bise.Run.from_mcmc(mcmc).health.mismatched
    counts += 1
    assert bise.Run.from_mcmc(mcmc).health.mismatched


@pytest.mark.parametrize(
    "below",
    [
        lambda top: dist.Uniform(0, top).expand([2]).to_event(1),
        lambda top: dist.ImproperUniform(dist.constraints.interval(0, top), (), ()),
    ],
    ids=["to_event", "improper"],
)
def test_draws_that_numpyro_constrained_with_stale_bounds_are_flagged(below):
    # NumPyro misses these bounds that vary, and converts every draw with the first it saw.
    def model():
        sample("x", below(sample("top", dist.HalfNormal())))

    kernel = HMC(model, step_size=0.5, num_steps=1, trajectory_length=None, adapt_step_size=False)
    assert bise.Run.from_mcmc(short_run(kernel)).health.mismatched


def test_a_scan_tells_its_length():
    lengths = []

    class Watch(Messenger):
        def process_message(self, msg):
            if msg["type"] == "control_flow":
                lengths.append(private.scan_length(msg))

    traced(Watch(lambda: (walk(Y), scan(lambda *_: (None, None), None, None, length=7))))
    assert lengths == [4, 7]


def test_a_site_is_seen_while_it_is_reparameterised():
    seen = {}

    def look(site):
        original = private.being_reparameterised()
        seen[site["name"]] = original and original["fn"].scale

    model = handlers.reparam(lambda: sample("x", dist.Normal(0, 2)), {"x": LocScaleReparam(0)})
    traced(handlers.substitute(model, substitute_fn=look))
    assert seen == {"x_decentered": 2, "x": None}
