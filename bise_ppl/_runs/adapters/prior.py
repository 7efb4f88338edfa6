"""Draws from a model's prior as a recording."""

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import coverage, execute
from bise_ppl._model.execute import Message, Spec
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import intake, proposals
from bise_ppl._runs.adapters.proposals import Proposal
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl._types import Array, Arrays


def proposal(traced: Program) -> Proposal:
    """The model's prior as a `Proposal`: each latent site is drawn given the sites before it."""
    flipped = tuple(name for name, site in traced.sites.items() if site.flipped)
    return Proposal((traced.spec,), coverage.used_values(traced), flipped=flipped)


def _marked_for_enumeration(traced: Program) -> list[str]:
    """The sites marked `infer={"enumerate": "parallel"}`, which NUTS sums out."""
    marked = []

    def choose(site: Message) -> Array:
        if site["infer"].get("enumerate") == "parallel":
            marked.append(site["name"])
        return execute.any_value(site)

    def visit(_: Arrays) -> Outputs:
        execute.execute(traced.spec, choose)
        return {}

    Graph(visit, {}, traced.graph.x64)
    return marked


def record(spec: Spec, count: int, seed: int) -> Recording:
    """`count` independent draws from the prior."""
    traced = intake.trace_sites(spec, {})
    for name in traced.named("latent"):
        if traced.sites[name].flat:
            raise BiseError(
                f"The prior of {name!r} is improper, so it has no draws. Give it a proper prior, or use MCMC."
            )
    marked, prior = set(_marked_for_enumeration(traced)), proposal(traced)
    draws = proposals.draw_many(prior.sample, count, seed, traced.graph.x64)
    if marked:
        # Sites that are marked for enumeration are dropped from the draws, so that they are summed out as in
        # the MCMC runs of the same pool. They stay if another latent site depends on them.
        graph = Graph(
            prior, {name: np.asarray(value[0, 0]) for name, value in draws.items()}, traced.graph.x64
        )
        kept = {name: value for name, value in draws.items() if name not in marked}
        if kept and not any(graph.reads(("term", name)) & marked for name in kept):
            draws = kept
    return Recording(traced.spec, draws, "prior", proposal=prior)
