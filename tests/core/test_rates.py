"""The error of a share of noisy decisions, against its spread in a simulation."""

import numpy as np
import pytest

from bise_ppl.core import rates


@pytest.mark.parametrize("noise", ["own", "shared", "repeats"])
def test_the_error_covers_the_true_rate(noise):
    rng, count, error, scores = np.random.default_rng(0), 2000, 0.15, []
    # With repeats, the margins take a few values, and those of 0.1 and -0.1 hold much of the mass.
    lattice = np.linspace(-1.9, 1.1, 16)
    truth = np.mean(lattice > 0) if noise == "repeats" else 0.025
    for _ in range(400):
        if noise == "repeats":
            margins = rng.choice(lattice + rng.normal(0, error, len(lattice)), count)
        else:
            margins = rng.normal(-1.96, 1, count) + rng.normal(0, error, count if noise == "own" else 1)
        found = rates.rate(margins, np.full(count, error), np.full(count, noise == "shared"))
        scores.append((found.value - truth) / np.hypot(found.sampling, found.noise))
    assert np.mean(np.abs(scores) < 1.96) > 0.92
    assert np.std(scores) > 0.6


def test_no_success_still_has_an_error():
    found = rates.rate(np.full(1000, -1.0), np.zeros(1000), np.zeros(1000, bool))
    # The rule of three puts the 95% bound at 3 in 1,000.
    assert (found.value, found.noise) == (0, 0)
    assert 1.96 * found.sampling == pytest.approx(0.003, rel=0.1)
