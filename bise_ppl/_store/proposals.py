"""Storing the density of a run that was drawn from a prior or a guide.

A prior is rebuilt from the model. A guide is stored as distributions if possible, and otherwise as its log
density at the run's draws.
"""

from dataclasses import replace

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._model import coverage, density
from bise_ppl._model.execute import Spec
from bise_ppl._model.settings import Model
from bise_ppl._runs.adapters import guides, prior, proposals
from bise_ppl._runs.adapters.proposals import Joint, Proposal
from bise_ppl._runs.run import Run
from bise_ppl._store import params
from bise_ppl._store.values import Stored, is_storable


def _log_density(run: Run, graph: Graph) -> np.ndarray:
    return density.log_density(density.of(graph), {}, run.flat, DEFAULT_MEMORY).reshape(run.shape)


def _describe_part(part: Spec | Joint, graph: Graph) -> Stored | None:
    if isinstance(part, Joint):
        return vars(part)
    if part.model is proposals.independent:
        return part.settings
    distributions = proposals.distributions(part, graph)
    return {"distributions": distributions} if distributions else None


def describe(run: Run) -> Stored | None:
    """What a file keeps of a run's proposal, if it has one."""
    proposal, graph = run.recording.proposal, run.graph
    if proposal is None:
        return None
    if graph is None:
        return {"kind": "recorded", "log_density": proposal}
    if run.source == "prior":
        return {"kind": "prior"}
    assert isinstance(proposal, Proposal)
    parts = [_describe_part(part, graph) for part in proposal.parts]
    if None not in parts and is_storable(parts):
        return {"kind": "parts", "parts": parts}
    return {
        "kind": "guide",
        **params.describe(proposal.params),
        "log_density": _log_density(run, graph),
        "covers": not coverage.widened(run.program, run.program, graph, run.flat, DEFAULT_MEMORY, {}),
    }


def _attach(run: Run, proposal: Proposal | np.ndarray) -> Run:
    return Run(replace(run.recording, proposal=proposal))


def _with_guide(stored: Stored, run: Run, guide: Model) -> Run:
    # The model's params are included because a guide may call the model's neural networks, and an automatic
    # guide declares no networks of its own.
    fitted = {**run.recording.spec.params, **stored["params"]}
    if stored.get("param_leaves", {}).keys() - fitted.keys():
        fitted |= params.restore(stored, guides.spec_of(guide, run.program.spec, {}))
    run = _attach(run, guides.prepare(guide, run.program, fitted)[1] or stored["log_density"])
    if run.graph is None or not np.allclose(_log_density(run, run.graph), stored["log_density"], 1e-4, 1e-2):
        raise BiseError(f"The guide does not match the one that was saved ({run.source}). Give it as it was.")
    return run


def restore(stored: Stored, run: Run, guide: Model | None, pooled: bool) -> Run:
    """`run` with the proposal that `describe` stored."""
    if stored["kind"] == "prior":
        return _attach(run, prior.proposal(run.program))
    if stored["kind"] == "parts":
        parts = (
            Joint(**part) if "fn" in part else Spec(proposals.independent, part) for part in stored["parts"]
        )
        return _attach(run, Proposal(tuple(parts), coverage.used_values(run.program)))
    if stored["kind"] == "guide" and guide is not None:
        return _with_guide(stored, run, guide)
    # Without its guide, the run has only the log densities at its own draws. They are not enough in a pool,
    # which needs the density at other runs' draws, or if the guide misses some of the model's support.
    if stored["kind"] == "guide" and (pooled or not stored["covers"]):
        raise BiseError(
            f"No file can hold the run's guide ({run.source}). Give it back with load(..., guide=)."
        )
    return _attach(run, stored["log_density"])
