"""Reweight finished NumPyro runs to a changed model, with error bars and a verdict, instead of refitting."""

from bise_ppl._api.cross_validate import cross_validate
from bise_ppl._api.evidence import evidence
from bise_ppl._api.explore import explore
from bise_ppl._api.next_run import next_run
from bise_ppl._api.reweight import expect, reweight, sweep
from bise_ppl._api.to_arviz import to_arviz
from bise_ppl._api.update import update
from bise_ppl._documents.report import report
from bise_ppl._errors import BiseError, UnreliableWarning
from bise_ppl._paper.estimate import estimate, estimate_array
from bise_ppl._paper.kappa import kappa
from bise_ppl._plots.densities import plot_densities
from bise_ppl._plots.evidence import plot_evidence
from bise_ppl._plots.folds import plot_folds
from bise_ppl._plots.forest import plot_forest
from bise_ppl._plots.maps import plot_map
from bise_ppl._plots.predictions import plot_predictions
from bise_ppl._plots.ranking import plot_ranking
from bise_ppl._plots.shares import plot_shares
from bise_ppl._plots.sweep import plot_sweep
from bise_ppl._report.table import table
from bise_ppl._runs.pool import Pool
from bise_ppl._runs.run import Run
from bise_ppl._store.files import load, save
from bise_ppl._studies.combine import combine
from bise_ppl._studies.derivatives import derivatives
from bise_ppl._studies.empirical_bayes import empirical_bayes
from bise_ppl._studies.influence import influence
from bise_ppl._studies.robustness import robustness
from bise_ppl._studies.sensitivity import sensitivity
from bise_ppl._studies.success_rate import success_rate
from bise_ppl._studies.tipping import tipping_point
from bise_ppl._studies.tipping_rows import tipping_rows
from bise_ppl.core.psis import psis

__all__ = [
    "BiseError",
    "Pool",
    "Run",
    "UnreliableWarning",
    "combine",
    "cross_validate",
    "derivatives",
    "empirical_bayes",
    "estimate",
    "estimate_array",
    "evidence",
    "expect",
    "explore",
    "influence",
    "kappa",
    "load",
    "next_run",
    "plot_densities",
    "plot_evidence",
    "plot_folds",
    "plot_forest",
    "plot_map",
    "plot_predictions",
    "plot_ranking",
    "plot_shares",
    "plot_sweep",
    "psis",
    "report",
    "reweight",
    "robustness",
    "save",
    "sensitivity",
    "success_rate",
    "sweep",
    "table",
    "tipping_point",
    "tipping_rows",
    "to_arviz",
    "update",
]
