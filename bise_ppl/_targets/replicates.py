"""Many targets that differ only in the weights of their rows, as bootstrap replicates and folds do."""

from collections.abc import Mapping

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model.density import Draws
from bise_ppl._model.pointwise import log_likelihoods
from bise_ppl._model.program import Program
from bise_ppl._targets.block import Block


def split_replicates(
    program: Program, row_weights: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], list[dict[str, np.ndarray]] | None]:
    """Split `row_weights` into those that all targets share, and those of each replicate.

    A site's weights hold replicates if they have one more axis than its rows. The second result is None if no
    site's do.
    """

    def has_replicates(site: str, weights: np.ndarray) -> bool:
        if ("term", site) not in program.graph.shapes:
            return weights.ndim > 1
        rows, elements = program.graph.shapes["term", site].shape, program.sites[site].shape
        return weights.shape != elements and weights.ndim > len(rows or elements)

    varied = {site: weights for site, weights in row_weights.items() if has_replicates(site, weights)}
    shared = {site: weights for site, weights in row_weights.items() if site not in varied}
    counts = {len(weights) for weights in varied.values()}
    if len(counts) > 1:
        raise BiseError(f"The row_weights hold {sorted(counts)} replicates. Give each site the same number.")
    if not counts:
        return shared, None
    # A DataFrame is indexed through `iloc`, so that each replicate is one of its rows and keeps the column
    # labels.
    by_position = {site: getattr(weights, "iloc", weights) for site, weights in varied.items()}
    return shared, [{site: weights[at] for site, weights in by_position.items()} for at in range(min(counts))]


def is_linear(program: Program, row_weights: Mapping[str, np.ndarray]) -> bool:
    """Whether these weights do nothing but multiply terms of the log density of `program`.

    They do more if, for example, a row limits a latent site's support, since dropping that row widens it.
    """
    graph = program.graph
    bounding = {
        key[1] for key in graph.keys("room below", "room above") if graph.reads(key) & program.latents.keys()
    }
    return all(
        site in program.parts.likelihood
        and site not in bounding
        and not program.parts.row_terms(site)
        and graph.shapes["term", site].shape == weights.shape
        for site, weights in row_weights.items()
    )


def weighted_change(block: Block, draws: Draws, memory: float) -> np.ndarray:
    """What a block's `extra_weights` add to its log density, `(target, draw)`."""
    program, total = block.program, np.zeros((len(block.index), len(next(iter(draws.values())))))
    powers = program.site_powers(block.powers)
    for site, extra in block.extra_weights.items():
        power = np.reshape(powers.get(site, 1.0), (-1, 1))
        for span, log_likelihood in log_likelihoods(program, [site], draws, memory):
            with np.errstate(invalid="ignore"):
                total += power * (extra[:, span] @ log_likelihood.T.astype(float))
    return total
