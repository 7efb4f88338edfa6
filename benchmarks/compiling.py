"""What a cold call on eight schools compiles."""

import time

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.infer import NUTS

import bise_ppl as bise
import problems
from benchmarks.models import schools


def _alternatives():
    return {
        "half-normal": {"priors": {"tau": dist.HalfNormal(5.0)}},
        "exponential": {"priors": {"tau": dist.Exponential(0.2)}},
        "Student-t": {"priors": {"mu": dist.StudentT(3.0, 0.0, 5.0)}},
        "narrow mu": {"priors": {"mu": dist.Normal(0.0, 3.0)}},
        "narrow tau": {"settings": {"scale": 3.0}},
    }


# A call, and what makes its options. Making a distribution compiles too, and that is not the call's doing.
CALLS = {
    "reweight": (bise.reweight, lambda: {"settings": {"scale": 3.0}}),
    "sweep": (bise.sweep, lambda: {"grid": {"scale": np.linspace(1, 10, 1000)}, "progress_bar": False}),
    "five alternatives": (bise.sweep, lambda: {"alternatives": _alternatives(), "progress_bar": False}),
    "transport": (bise.reweight, lambda: {"settings": {"scale": 3.0}, "transport": "always"}),
}


def measure(name):
    kernel = NUTS(schools, target_accept_prob=0.95)
    mcmc = problems.fit(schools, kernel=kernel, warmup=1000, y=problems.Y, sigma=problems.SIGMA, scale=5.0)
    jax.block_until_ready(mcmc.get_samples())
    call, options, times = CALLS[name][0], CALLS[name][1](), []

    def record(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            times.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record)
    start = time.perf_counter()
    call(mcmc, **options)
    return {"seconds": time.perf_counter() - start, "compilations": len(times), "their seconds": sum(times)}
