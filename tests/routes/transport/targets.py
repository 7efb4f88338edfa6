"""Calling the sampler by itself, and holding its draws against a truth."""

from dataclasses import replace

import numpy as np

from bise_ppl._routes.transport import sampler
from tests.problems import assert_less


def transport(run, settings=None, *, seed=0, memory=2e9, max_divergences=0.01, **changes):
    """A new `model` takes `settings` whole. Otherwise they change the run's."""
    settings = (settings or {}) if "model" in changes else {**run.settings, **(settings or {})}
    spec = replace(run.program.spec, settings=settings, **changes)
    return sampler.sample(
        spec, run, run.flat, None, seed=seed, memory=memory, max_divergences=max_divergences
    )


def assert_mean(values, truth, *, within):
    """`values` `(chain, draw, ...)` are within four errors of `truth`, and the errors are under `within`."""
    means = np.mean(values, axis=1, dtype=float)
    error = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    assert_less(error, within)
    assert_less(np.abs(means.mean(axis=0) - truth), 4 * error)


def passed(transported):
    """The draws of a result that has no fault."""
    assert not transported.faults
    return transported.run.draws
