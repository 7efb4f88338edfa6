"""Thirteen trials of the BCG vaccine against tuberculosis, and a random-effects model of them.

The counts are from Colditz et al. (1994), JAMA 271, 698-702, by way of `dat.bcg` in R's metafor.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

# The cases and the other people among the vaccinated, and then among the controls.
TRIALS = {
    "Aronson 1948": (4, 119, 11, 128),
    "Ferguson & Simes 1949": (6, 300, 29, 274),
    "Rosenthal et al. 1960": (3, 228, 11, 209),
    "Hart & Sutherland 1977": (62, 13536, 248, 12619),
    "Frimodt-Moller et al. 1973": (33, 5036, 47, 5761),
    "Stein & Aronson 1953": (180, 1361, 372, 1079),
    "Vandiviere et al. 1973": (8, 2537, 10, 619),
    "TPT Madras 1980": (505, 87886, 499, 87892),
    "Coetzee & Berjak 1968": (29, 7470, 45, 7232),
    "Rosenthal et al. 1961": (17, 1699, 65, 1600),
    "Comstock et al. 1974": (186, 50448, 141, 27197),
    "Comstock & Webster 1969": (5, 2493, 3, 2338),
    "Comstock et al. 1976": (27, 16886, 29, 17825),
}


def data():
    """Each trial's log risk ratio, and its standard error."""
    a, b, c, d = np.array(list(TRIALS.values()), float).T
    return {
        "y": np.log(a / (a + b) / (c / (c + d))),
        "se": np.sqrt(1 / a - 1 / (a + b) + 1 / c - 1 / (c + d)),
    }


def model(y, se):
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
    tau = numpyro.sample("tau", dist.HalfNormal(0.5))
    with numpyro.plate("trial", len(y)):
        numpyro.sample("y", dist.Normal(effect, (se**2 + tau**2) ** 0.5), obs=y)
