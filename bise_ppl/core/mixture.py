"""Runs whose draws overlap, as one mixture, and the importance weights of its draws for a target.

The paper takes each run's normalised density `φ_i` and each `κ_i` as known. Here the mixture supplies both:
its estimated constants normalise each run's density `p_i`, and its weights estimate `κ_i = E_target[φ_target
/ φ_i]` from every run's draws.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bise_ppl.core import estimators, normalizers
from bise_ppl.core.batches import Batches
from bise_ppl.core.psis import pareto_k
from bise_ppl.core.weights import Constants, ErrorModel, Estimate, Weights, normalize, widening

# Log odds are capped at this value, which is far enough under the logarithm of the largest float64 that a sum
# of odds does not overflow.
LOG_HUGE = 690.0
# A log κ above this value counts as infinite, because it comes from odds that were capped at LOG_HUGE. The
# margin of 100 allows for the squared weight that multiplies those odds.
_LOG_INFINITE = LOG_HUGE - 100


class Mixture:
    """The mixture of some `runs` of a pool. `index` gives their draws' places in the pool, sorted by batch.

    `log_density` `(run, draw)`, `owner` (the run that made each draw) and `r_eff` cover only these runs and
    their draws. `guess` is a first guess at the runs' log normalising constants.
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
        self.error_model = ErrorModel(batches, batches.of_draw[self.index], float(r_eff.mean()))
        self.counts = np.bincount(owner)
        self._members = np.eye(len(runs))[self.owner]
        log_density = log_density.take(order, axis=1)
        self.log_z = normalizers.solve(log_density, self.counts, guess)
        self.log_density, self.parts = normalizers.mix(log_density, self.counts, self.log_z)
        log_density -= self.log_z[:, None]
        log_odds = np.subtract(self.log_density, log_density, out=log_density)
        self.own_log_odds = log_odds[self.owner, np.arange(len(index))]
        self.odds = np.exp(np.minimum(log_odds, LOG_HUGE, out=log_odds), out=log_odds)
        # These are each batch's contributions to the error of each run's log constant. The first run's
        # constant is held fixed, so it has no error.
        self.log_z_error_terms = np.zeros((batches.count + 1, len(runs)))
        inverse = np.linalg.pinv(normalizers.curvature(self.parts))
        self.log_z_error_terms[:, 1:] = self.error_model.sum(self.parts[1:]) @ inverse

    def at(self, log_density: np.ndarray) -> np.ndarray:
        """The mixture's log density at new points, from its runs' log densities `(run, point)` there."""
        return estimators.log_sum(log_density.T + np.log(self.counts) - self.log_z)[:, 0]

    def reach(self, log_target: np.ndarray, covers: np.ndarray) -> "Reach":
        """Each target's importance ratios, log constant and κ, from `log_target` `(target, pooled draw)`.

        `covers` `(target, pooled run)` is false where the target's support is wider than the run's. That
        run's κ is then infinite.
        """
        log_ratio = log_target.take(self.index, axis=1)
        log_ratio -= self.log_density
        ratios, log_evidence = normalize(log_ratio)
        # This estimates κ by the paper's eq. 9. With `a = φ_i / Σ n φ`, the ratio `φ_target / φ_i` is `ratios
        # / a`, and `odds` is `1 / a`.
        log_kappa = np.log(np.maximum(np.square(ratios) @ self.odds.T, 1.0))
        finite = (log_kappa < _LOG_INFINITE) & covers[:, self.runs] & (log_evidence > -np.inf)[:, None]
        return Reach(log_ratio, ratios, log_evidence, np.where(finite, log_kappa, np.inf))

    def ess(self, log_kappa: np.ndarray, log_balance: np.ndarray) -> np.ndarray:
        """The paper's effective size, with each run's κ scaled up by its autocorrelation."""
        log_cost = log_kappa - np.log(self.r_eff)
        with np.errstate(invalid="ignore"):
            log_size = estimators.log_effective_size(log_cost, log_balance, np.log(self.counts))
        return np.nan_to_num(np.exp(log_size))

    def joint_ess(self, ratios: np.ndarray) -> np.ndarray:
        """Kish's effective size of the weights `target / mixture`, allowing for autocorrelation.

        It can far exceed the paper's effective size, which the method `ess` computes from each run's κ.
        """
        return estimators.kish_size(ratios, self.r_eff[self.owner])

    def share(self, weights: np.ndarray) -> np.ndarray:
        """The total of `weights` `(target, draw)` on each run's draws, `(target, run)`."""
        return weights @ self._members

    def log_evidence(self, reach: "Reach", weights: Weights) -> Estimate:
        """The targets' log constants. Errors enter directly, and through the runs' own constants."""
        return Estimate(reach.log_evidence, weights.evidence_terms + self._through_constants(reach))

    def _through_constants(self, reach: "Reach") -> np.ndarray:
        """The error terms that the runs' estimated constants pass on to the targets' constants."""
        return self.log_z_error_terms[:, 1:] @ (self.parts[1:] @ reach.ratios.T)

    def weigh(self, reach: "Reach", method: str) -> Weights:
        """The weights that `method` gives."""
        ignores_balance = method in estimators.IGNORES_BALANCE
        log_balance = np.zeros_like(reach.log_kappa) if ignores_balance else -reach.log_kappa
        ess, ratios = self.ess(reach.log_kappa, log_balance), reach.ratios
        shape = pareto_k(ratios, self.error_model.r_eff)
        if len(self.runs) == 1:
            return Weights(ratios, ratios, ess, shape, widening(ess), self.error_model)
        if method == "mixture":
            ess = self.joint_ess(ratios)
            # Errors in the runs' estimated constants change the normalised weights to first order only for
            # this method, so only its error model includes them.
            model = replace(self.error_model, constants=Constants(self.parts, self.log_z_error_terms))
            return Weights(ratios, ratios, ess, shape, widening(ess), model)
        # If κ is infinite for every run, the target is unreliable anyway. The runs then get equal balances,
        # so that the estimate still shows roughly where the target lies.
        log_balance[np.isinf(log_balance).all(axis=1)] = 0.0
        log_ratio = reach.log_ratio - reach.log_evidence[:, None] + self.own_log_odds
        with np.errstate(all="ignore"):
            log_weights = estimators.log_weights(method, log_ratio, log_balance[:, self.owner])
            values, log_total = normalize(log_weights)
            total = self._total(reach, values, log_total) if method in estimators.USES_BASELINE else None
        weightless = ~np.isfinite(log_total)
        values[weightless], ess[weightless] = ratios[weightless], 0.0
        return Weights(values, ratios, ess, shape, widening(ess), self.error_model, total)

    def _total(self, reach: "Reach", weights: np.ndarray, log_total: np.ndarray) -> Estimate:
        """The sum of the paper's weights before normalising.

        They divide by the estimated constants of the target and of the runs, so the error terms include
        those.
        """
        relative = self.error_model.sum(weights) + self.log_z_error_terms @ self.share(weights).T
        total = np.exp(log_total)
        return Estimate(
            total, total * (relative - self.error_model.sum(reach.ratios) - self._through_constants(reach))
        )


class Reach(NamedTuple):
    """What a mixture's draws say of some targets: their importance ratios, log constants and `log κ`.

    `log_ratio` and the normalised `ratios` are `(target, draw)`, and `log_kappa` is `(target, run)`.
    """

    log_ratio: np.ndarray
    ratios: np.ndarray
    log_evidence: np.ndarray
    log_kappa: np.ndarray

    def take(self, rows: np.ndarray) -> "Reach":
        """The reach of some of the targets."""
        return self if len(rows) == len(self.ratios) else Reach(*(field[rows] for field in self))
