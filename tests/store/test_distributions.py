"""Distributions, transforms and constraints are stored as calls of their constructors."""

import json

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.settings import same
from bise_ppl._store.arrays import Arrays
from bise_ppl._store.values import decode, encode, is_storable
from tests.store import zoo


def as_json(value):
    return json.dumps(encode(value, Arrays()))


def round_trip(value):
    return decode(json.loads(as_json(value)), Arrays())


def test_each_distribution_is_rebuilt_from_public_names():
    for name, (fn, _) in zoo.densities().items():
        text = as_json(fn)
        assert '"_' not in text, name
        assert same(decode(json.loads(text), Arrays()), fn) or name in ("beta proportion", "counts"), name


def test_a_call_is_what_the_user_wrote():
    assert json.loads(as_json(dist.Beta(2.0, 3.0))) == {
        "constructor": ["Beta", {"dict": [["concentration1", 2.0], ["concentration0", 3.0]]}, False]
    }


def test_constraints_come_back():
    for constraint in (constraints.real, constraints.positive, constraints.simplex, constraints.real_vector):
        assert round_trip(constraint) is constraint
    bounded = round_trip(constraints.independent(constraints.interval(1.0, 2.0), 1))
    assert bounded(np.array([[1.5, 1.5], [1.5, 2.5]])).tolist() == [True, False]


def test_precision_is_that_of_the_original():
    with enable_x64(True):
        fn = dist.MultivariateNormal(np.zeros(2), np.array([[2.0, 0.6], [0.6, 1.0]]))
    np.testing.assert_array_equal(round_trip(fn).scale_tril, np.asarray(fn.scale_tril), strict=True)


def test_what_no_call_gives_back_is_not_stored():
    class Mine(dist.Normal):
        pass

    edited = dist.LogNormal(0.0, 1.0)
    edited.loc = 3.0  # Its density still reads the 0.0 in `base_dist`.
    assert not is_storable(edited)
    assert not is_storable(Mine())
