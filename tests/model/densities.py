"""A changed model's log density at given points, with no weights in between."""

import jax
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import density, program
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import ABSENT, KEY
from bise_ppl._model.settings import bind

MEMORY = 1e9


def traced(model, draws, settings=None, *, source=None, inputs=None, **change):
    """The model on the latent sites of `draws`, which are `(draw, ...)`, in float64."""
    shapes = {name: jax.ShapeDtypeStruct(value.shape[1:], value.dtype) for name, value in draws.items()}
    return program.trace(
        Spec(model, bind(model, (), settings or {}), **change), shapes, True, source=source, traced=inputs
    )


def with_keys(draws):
    count = len(next(iter(draws.values())))
    keys = np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32)
    return {**draws, KEY: keys, ABSENT: np.zeros(count, bool)}


def log_density(model, draws, settings=None, **change):
    return density.log_density(
        traced(model, draws, settings, **change).density(), {}, with_keys(draws), MEMORY
    )


def output(target, key, draws):
    return evaluate(target.graph, [key], with_keys(draws))[key]


def assert_close(ours, truth):
    assert not np.isnan(truth).any()
    np.testing.assert_allclose(ours, truth, rtol=1e-9, atol=1e-9)
