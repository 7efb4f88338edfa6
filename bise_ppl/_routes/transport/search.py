"""The probe's jumps of one coordinate, made from the warm chains, to find mass that no gradient leads to."""

from typing import NamedTuple

import numpy as np

from bise_ppl._model.density import Density
from bise_ppl._model.space import Space
from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl._verdict import scouts
from bise_ppl.core import jumps

# How many of the chains' last points jump, and how often each.
PARTICLES, JUMPS = 256, 6
# A jump matters if its particle would take it with this chance. It is far beyond this many sds.
LIKELY, FAR = 0.1, 4.0
# A spike falls by a nat within this part of its coordinate's usual width, and matters from this mass on.
SHARP, MATERIAL = 0.3, 0.01


class Found(NamedTuple):
    """Likely points that lie far from the chains, the likeliest first, and the coordinate of any spike."""

    far: np.ndarray
    spike: int | None = None


def _is_sharp(chains: Chains, points: np.ndarray, log_density: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    beside = chains.log_density(np.concatenate([points - offsets, points + offsets]))
    return log_density > beside.reshape(2, -1).max(axis=0) + 1


def look(chains: Chains, history: History, space: Space, changed: Density, memory: float) -> Found:
    """Search the sites that the `changed` terms read."""
    points, gradients = (part[-PARTICLES:].astype(float) for part in history.cloud())
    mean, sd = points.mean(axis=0), points.std(axis=0)
    particles = space.constrain(points, {}, memory)[0]
    sent = scouts.send(space, space.program, changed, particles, points, sd, JUMPS, chains.rng, memory)
    if sent is None:
        return Found(points[:0])
    landed = chains.log_density(sent.points[:, 1:].reshape(-1, len(sd))).reshape(len(points), JUMPS)
    log_density = np.c_[history.log_density.ravel()[-PARTICLES:], landed]
    chance = jumps.chances(log_density - sent.log_proposal)
    particle, copy = np.nonzero((chance > LIKELY) & (np.arange(JUMPS + 1) > 0))
    ends, along, chance = sent.points[particle, copy], sent.coordinate[particle], chance[particle, copy]

    higher = log_density[particle, copy] > log_density[particle, 0] + 1
    if higher.any():
        width = np.minimum(1 / gradients.std(axis=0), sd)
        offsets = SHARP * width * (along[higher, None] == np.arange(len(sd)))
        sharp = _is_sharp(chains, ends[higher], log_density[particle, copy][higher], offsets)
        mass = np.bincount(along[higher], chance[higher] * sharp, len(sd))
        mass /= np.maximum(np.bincount(sent.coordinate, minlength=len(sd)), 1)
        if mass.max() > MATERIAL:
            return Found(points[:0], int(mass.argmax()))
    far = np.abs(ends[np.arange(len(ends)), along] - mean[along]) > FAR * sd[along]
    return Found(ends[far][np.argsort(-chance[far])])
