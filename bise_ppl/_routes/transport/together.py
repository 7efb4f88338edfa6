"""One set of chains for many folds that lie near each other.

The chains sample the mixture of the folds' posteriors. A fold's weight at a draw is then its share of the
mixture's density there. So its weights are bounded, even if they were heavy-tailed at the runs' own draws.
"""

from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import density
from bise_ppl._model.density import Term
from bise_ppl._model.potential import Potential, by_row
from bise_ppl._routes.route import Prospects
from bise_ppl._routes.transport import sampler
from bise_ppl._routes.transport.blocks import FarBlock
from bise_ppl._routes.transport.chains import CHAINS
from bise_ppl._runs.pooled import take
from bise_ppl._sample import WeightedSample, of_own_draws
from bise_ppl._targets.block import Block
from bise_ppl._types import Arrays
from bise_ppl.core.chains import mixing
from bise_ppl.core.estimators import kish_size
from bise_ppl.core.weights import normalize

# The constants below are judgements that affect only the running time, because a fold that the mixture does
# not serve gets chains of its own.
# Chains are shared only with at least this many folds and coordinates. With fewer, separate chains would not
# cost much more.
FEWEST_FOLDS, FEWEST_COORDINATES = 8, 50
# A fold counts as near the others if the runs' draws gave it more than this effective size. Folds that lie
# farther away would be separate modes of the mixture.
NEAR_ESS = 3.0
# The number of draws to make per fold, and the limit on their total. Few are needed per fold, because each
# fold also uses many of the other folds' draws.
DRAWS_EACH, MOST_DRAWS = 256, 16_384
# The largest size of the matrix of row weights, folds by rows. Every gradient multiplies by that matrix.
MOST_WEIGHTS = 1e6

_LOG_RATIOS, _MIXTURE = ("log ratios", ""), ("extra", "(mixture)")


def _graph(block: Block, log_constants: np.ndarray) -> Graph:
    """The full-data graph with two more outputs: each fold's log ratio to it, and that of their mixture."""
    graph, extra = block.program.graph, dict(block.extra_weights)
    keys = [term.key for term in block.density.values()]
    rows = [
        by_row(term, extra)
        for term in block.density.values()
        if term.key[0] == "term" and term.key[1] in extra
    ]
    matrices = {term.key: term.power * sparse.csr_array(extra[term.key[1]]).toarray() for term in rows}

    def outputs(inputs: Arrays) -> Outputs:
        values = graph.call(inputs, {*keys, *matrices})
        products = (
            jnp.matmul(matrices[key], jnp.ravel(values[key]), precision="highest") for key in matrices
        )
        log_ratios = sum(products)
        return {**values, _LOG_RATIOS: log_ratios, _MIXTURE: jax.nn.logsumexp(log_ratios - log_constants)}

    return Graph(outputs, graph.inputs, graph.x64)


def near_folds(far: FarBlock, prospects: Prospects) -> np.ndarray:
    """The positions in the block of the folds that should share chains: none, or at least `FEWEST_FOLDS`."""
    block, own = far.block, prospects.of(far.block.index)
    weights = list(block.extra_weights.values())
    are_folds = bool(weights) and all(map(sparse.issparse, weights)) and not block.powers
    is_small = sum(np.prod(each.shape) for each in weights) <= MOST_WEIGHTS
    rows = np.flatnonzero((own.ess > NEAR_ESS) & (own.goal <= 2 * thresholds.AMPLE_ESS))
    is_costly = far.posteriors.potential.size >= FEWEST_COORDINATES and len(rows) >= FEWEST_FOLDS
    return rows if are_folds and is_small and is_costly else rows[:0]


def samples(far: FarBlock, route: str, attempt: int) -> Iterator[WeightedSample]:
    """Yield a sample for each fold that the mixture's draws serve well, and nothing if the chains fail."""
    block, posteriors, pooled = far.block, far.posteriors, far.problem.pooled
    memory, folds = posteriors.memory, len(far.block.index)
    # Rough estimates of the folds' normalising constants are enough, because they only set each fold's share
    # of the mixture.
    old = take(far.problem.draws, pooled.rows(far.run))
    at_old = evaluate(_graph(block, np.zeros(folds)), [_LOG_RATIOS], old, memory)[_LOG_RATIOS]
    log_constants = logsumexp(at_old.astype(float), axis=0) - np.log(len(at_old))
    graph = _graph(block, log_constants)
    terms = [*(replace(term, graph=graph) for term in block.density.values()), Term(graph, _MIXTURE)]
    potential = Potential.of(posteriors.space, density.total(terms), memory)
    if potential is None:
        return

    affordable = memory / (2 * sampler.BYTES_PER_VALUE * potential.size) - CHAINS
    num_draws = int(min(DRAWS_EACH * folds * (1 + attempt), MOST_DRAWS, affordable))
    accepted = pooled.runs[far.run].recording.max_divergences
    goal = sampler.goal_of(potential.size, memory, accepted, thresholds.LEAST_CHAIN_ESS, max(num_draws, 0))
    goal = replace(goal, parts=folds)
    (made,) = sampler.sample_block(replace(posteriors, potential=potential), goal, far.generator(attempt))
    if made.draws is None or made.faults[0]:
        return

    flat = {name: value[0] for name, value in made.draws.items()}
    log_ratios = evaluate(graph, [_LOG_RATIOS], flat, memory)[_LOG_RATIOS].T - log_constants[:, None]
    weights = normalize(log_ratios - logsumexp(log_ratios, axis=0))[0]
    # The weights are autocorrelated along a chain for about as long as the folds' log ratios are, so the Kish
    # size is divided by the autocorrelation time of those log ratios.
    time = mixing([log_ratios.T.reshape(CHAINS, -1, folds)]).typical_time
    ess, unknown = kish_size(weights) / time, np.full((2, 1), np.nan)
    for row in np.flatnonzero(ess > thresholds.LEAST_ESS)[:, None]:
        own = block.take(row)
        sample = of_own_draws(
            far.problem, own, route, far.run, made.draws, weights[row], unknown, CHAINS, ess[row]
        )
        yield replace(sample, probed=True)
