"""Connected runs as one mixture, and the weights that carry its draws to a target.

The paper takes each density `φ_i` and each `κ_i` as known. Here the mixture supplies both: its constants
turn `p_i` into `φ_i`, and its weights estimate `κ_i = E_target[φ_target / φ_i]` from every run's draws.
"""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bise_ppl.core import estimators, normalizers
from bise_ppl.core.batches import Batches
from bise_ppl.core.psis import pareto_k

# Just under the logarithm of the largest float64, with room for a sum.
LOG_HUGE = 690.0


class Mixture:
    """The draws of `runs`, which are `index` in the pool, sorted by batch.

    `log_density` `(run, draw)` and `owner` cover these runs and draws alone, and `r_eff` these runs.
    """

    def __init__(
        self,
        runs: np.ndarray,
        index: np.ndarray,
        log_density: np.ndarray,
        owner: np.ndarray,
        r_eff: np.ndarray,
        batches: Batches,
        guess: np.ndarray,
    ) -> None:
        order = np.argsort(batches.of_draw[index], kind="stable")
        self.runs, self.index, self.owner, self.r_eff = runs, index[order], owner[order], r_eff
        self.batches, self.batch = batches, batches.of_draw[self.index]
        self.counts = np.bincount(owner)
        self.members = sparse.csr_array((np.ones(len(owner)), (self.owner, np.arange(len(owner)))))
        log_density = log_density.take(order, axis=1)
        self.log_z = normalizers.solve(log_density, self.counts, guess)
        self.log_density, self.parts = normalizers.mix(log_density, self.counts, self.log_z)
        log_density -= self.log_z[:, None]
        log_odds = np.subtract(self.log_density, log_density, out=log_density)
        self.own_log_odds = log_odds[self.owner, np.arange(len(index))]
        self.odds = np.exp(np.minimum(log_odds, LOG_HUGE, out=log_odds), out=log_odds)
        # Each batch's influence on each log constant, with the first held fixed.
        self.log_z_error_terms = np.zeros((batches.count, len(runs)))
        inverse = np.linalg.pinv(normalizers.curvature(self.parts))
        self.log_z_error_terms[:, 1:] = batches.sum(self.parts[1:], self.batch) @ inverse

    def at(self, log_density: np.ndarray) -> np.ndarray:
        """The mixture's log density at new points, from its runs' `(run, point)`."""
        return estimators.log_sum(log_density.T + np.log(self.counts) - self.log_z)[:, 0]


class Reach:
    """How well a mixture reaches each row of `log_target`, `(target, pooled draw)`.

    `covers` `(target, pooled run)` is false where the target's support is the wider, so κ is infinite.
    """

    def __init__(self, mixture: Mixture, log_target: np.ndarray, covers: np.ndarray) -> None:
        self.mixture = mixture
        log_ratio = log_target.take(mixture.index, axis=1)
        log_ratio -= mixture.log_density
        peak = log_ratio.max(axis=1, keepdims=True)
        self.possible = peak[:, 0] > -np.inf
        log_ratio[~self.possible] = peak[~self.possible] = 0.0
        self.weights = log_ratio - peak
        np.exp(self.weights, out=self.weights)
        total = self.weights.sum(axis=1, keepdims=True)
        self.weights *= 1 / total
        self.log_evidence = (peak + np.log(total))[:, 0]
        self.log_weights = np.subtract(log_ratio, self.log_evidence[:, None], out=log_ratio)
        # Eq. 9. With `a = φ_i / Σ n φ`, the ratio `φ_target / φ_i` is `weights / a`, and `odds` is `1 / a`.
        log_kappa = np.log(np.maximum(np.square(self.weights) @ mixture.odds.T, 1.0))
        finite = (log_kappa < LOG_HUGE - 100) & covers[:, mixture.runs] & self.possible[:, None]
        self.log_kappa = np.where(finite, log_kappa, np.inf)

    def size(self, log_balance: np.ndarray) -> np.ndarray:
        """The paper's effective size, with each run's κ scaled up by its autocorrelation."""
        log_cost = self.log_kappa - np.log(self.mixture.r_eff)
        with np.errstate(invalid="ignore"):
            log_size = estimators.log_effective_size(log_cost, log_balance, np.log(self.mixture.counts))
        return np.nan_to_num(np.exp(log_size))


@dataclass
class Means:
    """Estimates `(target, quantity)`, and their influence summed by batch, `(batch, target, quantity)`."""

    value: np.ndarray
    error_terms: np.ndarray


class Weights:
    """One method's weights `(target, draw)`, normalised, on the draws of a mixture."""

    def __init__(self, reach: Reach, method: str) -> None:
        self.reach, self.mixture, self.method = reach, reach.mixture, method
        log_balance = (
            np.zeros_like(reach.log_kappa) if method in estimators.IGNORES_BALANCE else -reach.log_kappa
        )
        self.ess = reach.size(log_balance)
        self.pareto_k = pareto_k(reach.weights, float(self.mixture.r_eff.mean()))
        if method == "mixture" or len(self.mixture.runs) == 1:
            self.values, self.total = reach.weights, np.ones(len(self.ess))
            return
        # With no finite κ the target is unreliable anyway. Equal balances still show roughly where it lies.
        log_balance[np.isinf(log_balance).all(axis=1)] = 0.0
        log_ratio = reach.log_weights + self.mixture.own_log_odds
        with np.errstate(all="ignore"):
            log_weights = estimators.log_weights(method, log_ratio, log_balance[:, self.mixture.owner])
            log_total = estimators.log_sum(log_weights)
            self.values, self.total = np.exp(log_weights - log_total), np.exp(log_total[:, 0])
        unweighed = ~np.isfinite(log_total[:, 0])
        self.values[unweighed], self.ess[unweighed] = reach.weights[unweighed], 0.0

    def take(self, rows: slice) -> "Weights":
        """The weights of some of the targets."""
        part, reach = object.__new__(Weights), copy.copy(self.reach)
        vars(reach).update({name: value[rows] for name, value in vars(reach).items() if name != "mixture"})
        vars(part).update({name: vars(self)[name][rows] for name in ("ess", "pareto_k", "values", "total")})
        part.reach, part.mixture, part.method = reach, self.mixture, self.method
        return part

    @cached_property
    def share(self) -> np.ndarray:
        """The weight that each run's draws carry, `(target, run)`."""
        return (self.mixture.members @ self.by_draw[0]).T

    @cached_property
    def widening(self) -> np.ndarray:
        """Few effective weights hide their own variance, so errors are widened by this factor."""
        size = self.ess
        if self.method == "mixture":
            # Runs cover for each other's tails here, so the weights count for more than the paper's size.
            size = np.maximum(size, 1 / (self.squares @ (1 / self.mixture.r_eff)[self.mixture.owner]))
        return 1 + 3 / np.sqrt(np.maximum(size, 1.0))

    @cached_property
    def squares(self) -> np.ndarray:
        """The squared weights."""
        return np.square(self.values)

    @cached_property
    def by_draw(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights as `(draw, target)`, for gathering draws, and their squares, which float32 serves."""
        weights = np.ascontiguousarray(self.values.T)
        return weights, np.square(weights, dtype=np.float32)

    @cached_property
    def mass(self) -> np.ndarray:
        """The weight in each batch, `(batch, target)`."""
        return self.mixture.batches.sum(self.values, self.mixture.batch)

    @cached_property
    def evidence_error_terms(self) -> np.ndarray:
        """Each batch's influence on the log evidence, directly and through the constants."""
        mixture, weights = self.mixture, self.reach.weights
        direct = self.mass if self.values is weights else mixture.batches.sum(weights, mixture.batch)
        return direct + mixture.log_z_error_terms[:, 1:] @ (mixture.parts[1:] @ weights.T)

    def means(self, values: np.ndarray) -> Means:
        """Self-normalised means of `values` `(draw, quantity)`."""
        mixture = self.mixture
        error_terms = mixture.batches.dot(self.values, values, mixture.batch)
        mean = error_terms.sum(axis=0)
        error_terms -= self.mass[..., None] * mean
        # Error in the constants is of first order for the mixture's weights alone.
        if self.method == "mixture" and len(mixture.runs) > 1:
            slopes = [
                (self.values * part) @ values - (self.values @ part)[:, None] * mean for part in mixture.parts
            ]
            error_terms += np.tensordot(mixture.log_z_error_terms, np.stack(slopes), 1)
        return Means(mean, error_terms)

    def about(self, means: Means, baseline: np.ndarray) -> Means:
        """Eqs. 4 and 11, `c + Σ w (d - c)`, for the methods whose weights do not sum to one."""
        if self.method not in estimators.USES_BASELINE:
            return means
        total, excess = self.total[:, None], means.value - baseline
        on_total = self.mass + self.mixture.log_z_error_terms @ self.share.T - self.evidence_error_terms
        return Means(baseline + total * excess, total * (means.error_terms + on_total[..., None] * excess))

    def error(self, error_terms: np.ndarray) -> np.ndarray:
        """Standard errors `(target, ...)` from influences `(batch, target, ...)`."""
        return (self.mixture.batches.error(error_terms).T * self.widening).T
