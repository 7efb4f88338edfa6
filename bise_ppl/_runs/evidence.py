"""The normalising constant of the density that a run's draws follow: for a posterior, its evidence."""

import math
from typing import NamedTuple

import numpy as np
from numpyro import distributions as dist

from bise_ppl._faults import Fault, Faults
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import density, elements, execute, supports
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import private
from bise_ppl._runs.run import Run
from bise_ppl.core import bridge

# On funnels and curved ridges, errors held down to this many effective draws of overlap, where they are 0.25.
LEAST_OVERLAP = 25


class Evidence(NamedTuple):
    """A log normalising constant, its standard error, the rules that it fails, and any remark."""

    value: float
    mcse: float
    faults: Faults
    note: str


def improper_sites(program: Program) -> list[str]:
    """The latent sites whose priors need not integrate to one: flat ones, and those under a power."""
    flat = set()

    def choose(site: execute.Message) -> object:
        fn = site["fn"]
        if isinstance(supports.base(fn), dist.ImproperUniform) or private.is_masked_out(fn):
            flat.add(site["name"])
        return execute.any_value(site)

    def visit(_: object) -> Outputs:
        execute.execute(program.spec, choose)
        return {}

    Graph(visit, {}, program.graph.x64)
    flat |= {name for name, power in program.site_powers().items() if power != 1}
    flat |= {
        elements.whole(name)
        for name, power in program.spec.powers.items()
        if program.is_baked(name) and power != 1
    }
    return [name for name in program.named("latent") if name in flat]


def improper_note(program: Program) -> str:
    """What to say of the evidence of a model with improper priors. Empty if it has none."""
    if not (names := improper_sites(program)):
        return ""
    return (
        f"the prior of {', '.join(map(repr, names))} is improper or not normalised, so this evidence can be "
        "compared only with that of a model with the same prior"
    )


def _bridge(run: Run, seed: int, memory: float) -> bridge.Bridge:
    space, held = run.space, run.space.held
    points = space.unconstrain(run.flat, memory) if space.free else np.zeros((run.size, 0))
    columns = [run.flat[name].reshape(run.size, -1) for name in held]
    ends = np.cumsum([math.prod(run.flat[name].shape[1:]) for name in held], dtype=int)

    def log_density(continuous: np.ndarray, discrete: np.ndarray) -> np.ndarray:
        parts = zip(held, np.split(discrete, ends, axis=1), strict=False)
        draws = {name: part.reshape(len(part), *run.flat[name].shape[1:]) for name, part in parts}
        log_jacobian = np.zeros(len(continuous))
        if space.free:
            draws, log_jacobian = space.constrain(continuous, draws, memory)
        with np.errstate(invalid="ignore"):
            level = density.log_density(run.density, {}, draws, memory) + log_jacobian
        return np.where(np.isfinite(level), level, -np.inf)

    discrete = np.concatenate([np.zeros((run.size, 0), int), *columns], axis=1)
    rng, r_eff = np.random.default_rng([seed, 3]), 1 / run.mixing.typical_time
    return bridge.log_constant(log_density, points, discrete, run.layout, r_eff, rng)


def log_evidence(run: Run, *, seed: int, memory: float) -> Evidence:
    """The log constant of `run.density`. Draws from a prior or a guide follow one whose constant is 1."""
    if run.recording.proposal is not None:
        return Evidence(0.0, 0.0, {}, "")
    faults = dict(run.health.faults("the run"))
    estimate = _bridge(run, seed, memory)
    if not estimate.overlap >= LEAST_OVERLAP:
        faults[Fault.POOR_BRIDGE] = f"{estimate.overlap:.0f} effective draws, and {LEAST_OVERLAP} are needed"
    # A constant such as log 2π rounds the same way in every row, so that error grows with the sum.
    rounding = abs(estimate.value) * np.finfo(np.float64 if run.program.graph.x64 else np.float32).eps / 2
    return Evidence(
        estimate.value, float(np.hypot(estimate.mcse, rounding)), faults, improper_note(run.program)
    )
