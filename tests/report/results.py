"""Results for reports and figures. Each is made once, from exact draws, and must not be changed."""

import warnings
from functools import cache, wraps

import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise
from problems import Schools, eight_schools, normal_run
from problems.pooled_mean import GROUPS, PooledMean

SCHOOLS = ["Choate", "Deerfield", "St. Paul's, NH", "_Exeter", "$5 to $6", "f", "g", "h"]
# Unsorted. The runs at 0 and 1 reach neither end.
LOCS = np.random.default_rng(0).permutation(np.arange(-6, 7.1, 0.25))
ALTERNATIVES = {
    "_as fitted": {},
    r"from $\nope to $2": {"loc": 0.5},
    "far": {"loc": 9.0},
    "broken": {"scale": -1.0},
}


def once(make):
    @cache
    @wraps(make)
    def quietly():
        with warnings.catch_warnings(action="ignore", category=bise.UnreliableWarning):
            return make()

    return quietly


def changed(result, group, name, index, value):
    """A copy of a result with some values replaced."""
    result = result.copy(deep=True)
    result[group][name].values[index] = value
    return result


@once
def normals():
    return bise.Pool([normal_run(0.0, shape=(2, 1000)), normal_run(1.0, seed=1, shape=(2, 1000))])


@once
def schools():
    draws = Schools().draws(0, (2, 1000)) | {"diverging": np.zeros((2, 1000), bool)}
    return bise.Pool(bise.Run.from_draws(eight_schools, draws, Schools().settings))


@once
def one():
    return bise.reweight(schools(), {"tau_scale": 2.0}, base={}, coords={"school": SCHOOLS})


@once
def geometric():
    return bise.sweep(
        schools(), {"tau_scale": np.geomspace(1, 10, 30)}, groups="posterior", probe=False, transport=False
    )


@once
def line():
    return bise.sweep(normals(), {"loc": LOCS}, base={"loc": 0.0}, probe=False, transport=False)


@once
def wide():
    """Three targets with 95% intervals, and awkward labels."""
    grid = {"mu_scale": [3.0, 4.0, 5.0]}
    return bise.sweep(
        schools(), grid, base={}, coords={"school": SCHOOLS}, probe=False, transport=False, ci_prob=0.95
    )


@once
def plane():
    grid = {"loc": np.linspace(3, -3, 40), "scale": np.geomspace(0.4, 2.5, 25)}
    return bise.sweep(normals(), grid, probe=False, transport=False)


@once
def named():
    run = normals().runs[0]
    return bise.sweep(
        run, alternatives=ALTERNATIVES, base="_as fitted", groups="posterior", probe=False, transport=False
    )


@once
def event():
    grid = {"loc": np.linspace(0, 1, 5)}
    return bise.expect(
        normals(), lambda draw: draw["x"] > 0, grid=grid, groups="posterior", probe=False, transport=False
    )


def _clashing(mean=0.0, count=2):
    x = numpyro.sample("mean", dist.Normal(mean))
    numpyro.deterministic("statistic", x * np.arange(1.0, count + 1))
    numpyro.deterministic("run", 1 / x**2)


@once
def clashing():
    """Sites named like dims and columns. `run` has a heavy tail, and `statistic` changes its length."""
    draws = {"mean": np.random.default_rng(0).normal(size=(2, 1000))}
    run = bise.Run.from_draws(_clashing, draws, {})
    return bise.sweep(run, {"mean": [0.0, 0.2, 0.4], "count": [2, 3]}, probe=False, transport=False)


@once
def derivatives():
    return bise.derivatives(schools(), probe=False, transport=False)


@once
def influence():
    return bise.influence(schools(), probe=False, transport=False, coords={"school": SCHOOLS})


@once
def sensitivity():
    return bise.sensitivity(schools(), prior_sites=["mu", "tau"], probe=False, transport=False)


def _scores(tau_scale):
    folds = np.array([1, 0, 0, 1, 0, 1, 1, 1])
    return bise.cross_validate(schools(), {"tau_scale": tau_scale}, folds=folds, probe=False, transport=False)


@once
def scores():
    return _scores(5.0)


@once
def other_scores():
    return _scores(2.0)


@once
def pooled_mean():
    return PooledMean.sound().run()


@once
def sound():
    return bise.robustness(pooled_mean(), "effect", threshold=0, max_share=0.2)


@once
def on_the_prior():
    return bise.robustness(PooledMean.weak().run(), "effect", threshold=0)


@once
def on_a_group():
    return bise.robustness(PooledMean.lopsided().run(), "effect", threshold=0, folds=GROUPS)
