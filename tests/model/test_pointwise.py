"""Each row's log likelihood, in windows."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from scipy import special, stats

from bise_ppl._model import pointwise
from tests.model.densities import assert_close, traced
from tests.model.truths import rng

B = rng().normal(size=(4, 3))


def data(rows):
    return {"x": rng(1).normal(size=(rows, 3)), "group": rng(2).integers(3, size=rows)}


def model(x, group):
    b = sample("b", dist.Normal().expand([3]))
    sample("first", dist.Normal(b), obs=np.ones(3))
    sample("robust", dist.StudentT(4, x @ b + b[group], jnp.exp(b[0])), obs=x[:, 0])
    sample("choice", dist.Categorical(logits=x * b), obs=group)
    factor("one", b[0])
    sample("pairs", dist.Normal(x @ jnp.outer(b, b[:2])).to_event(1), obs=x[:, :2])
    sample("count", dist.Poisson(jnp.exp(x @ b)), obs=group)
    sample("coin", dist.Bernoulli(logits=x @ b), obs=group % 2)
    sample("joined", dist.Categorical(logits=jnp.stack([x @ b, x[:, 0], -x @ b], axis=1)), obs=group)
    sample("running", dist.Normal(jnp.cumsum(x @ b)), obs=x[:, 1])


def truth(x, group):
    """By site, `(draw, element)`."""
    linear = B @ x.T
    return {
        "first": stats.norm.logpdf(1, B),
        "robust": stats.t.logpdf(x[:, 0], 4, linear + B[:, group], np.exp(B[:, :1])),
        "choice": special.log_softmax(x * B[:, None], axis=-1)[:, np.arange(len(x)), group],
        "one": B[:, :1],
        "pairs": stats.norm.logpdf(x[:, :2], linear[..., None] * B[:, None, :2]).reshape(len(B), -1),
        "count": stats.poisson.logpmf(group, np.exp(linear)),
        "coin": stats.bernoulli.logpmf(group % 2, special.expit(linear)),
        "joined": np.choose(group, [linear, x[:, 0], -linear])
        - np.log(2 * np.cosh(linear) + np.exp(x[:, 0])),
        "running": stats.norm.logpdf(x[:, 1], linear.cumsum(axis=1)),
    }


@pytest.mark.parametrize(("width", "rows"), [(1000, None), (7, None), (7, rng().permutation(164)[:20])])
def test_windows_hold_the_rows_in_order(width, rows):
    target, true = traced(model, {"b": B}, data(20)), truth(**data(20))
    memory = 8 * 8 * len(B) * width
    sums = [(("elements" if site == "pairs" else "term", site),) for site in true]
    spans, windows = zip(*pointwise.windows(target.graph, sums, {"b": B}, memory, rows), strict=True)
    assert [span.stop - span.start for span in spans] == [window.shape[1] for window in windows]
    assert max(window.shape[1] for window in windows) <= width
    assert_close(np.hstack(windows), np.hstack(list(true.values()))[:, slice(None) if rows is None else rows])


@pytest.mark.parametrize("site", ["robust", "choice", "pairs", "count", "coin", "joined"])
def test_a_window_costs_the_same_however_many_rows_there_are(site):
    graphs = (
        pointwise._window(traced(model, {"b": B}, data(n)).graph, [[("term", site)]], 8) for n in (20, 2000)
    )
    few, many = (graph.slice((pointwise._WINDOW,)).work for graph in graphs)
    assert 0 < few == many
