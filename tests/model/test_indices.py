"""An index that passes the end of its array is refused, however the model indexes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

from bise_ppl import BiseError
from tests.model.densities import traced

DRAWS = {"a": np.zeros((4, 2))}
WAYS = {
    "rows": lambda a, group: a[group],
    "from one": lambda a, group: a[jnp.asarray(group + 1) - 1],
    "matrix": lambda a, group: jnp.outer(jnp.ones(5), a)[np.arange(3), group],
    "one traced": lambda a, group: a[jnp.asarray(group)[-1]],
    "jit": jax.jit(lambda a, group: a[group]),
    "scan": lambda a, group: scan(lambda _, at: (None, a[at]), None, group)[1],
    "update": lambda a, group: a.at[group].add(1.0).sum(),
    "segments": lambda a, group: a @ jax.ops.segment_sum(jnp.ones(3), group, 2),
}


def model(group, way=WAYS["rows"], scale=1.0):
    sample(
        "y", dist.Normal(way(sample("a", dist.Normal(0, scale).expand([2])), np.array(group))), obs=np.ones(3)
    )


@pytest.mark.parametrize("name", WAYS)
def test_an_index_past_either_end_is_refused(name):
    source = traced(model, DRAWS, {"group": [0, 1, 1], "way": WAYS[name]})
    assert traced(model, DRAWS, {"group": [1, 0, 0], "way": WAYS[name]}, source=source).terms == ["a", "y"]
    for last in (2, -3):
        with pytest.raises(BiseError, match=r"passes the end of an array of shape \(.*2"):
            traced(model, DRAWS, {"group": [0, 1, last], "way": WAYS[name]}, source=source)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"group": [0, 1, 1]}, {"group": [0, 1, -1]}),
        ({"group": [0, 1, 2]}, {"group": [2, 1, 2]}),
        ({"group": [0, 1, 1]}, {"group": [0, 1, 2], "way": lambda a, group: a.at[group].get(mode="clip")}),
    ],
    ids=["from the end", "as in the runs", "clipped on purpose"],
)
def test_what_is_meant_is_allowed(before, after):
    assert traced(model, DRAWS, after, source=traced(model, DRAWS, before)).terms == ["a", "y"]
