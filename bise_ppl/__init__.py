"""Reweight finished NumPyro runs to a changed model, with error bars and a verdict, instead of refitting."""

from bise_ppl._errors import BiseError, UnreliableWarning
from bise_ppl._pool.pool import Pool
from bise_ppl._report.report import report, table
from bise_ppl._result.arviz import to_arviz
from bise_ppl._run import Run
from bise_ppl._store.files import load, save
from bise_ppl._workflows.estimate import estimate, estimate_array
from bise_ppl._workflows.reweight import expect, reweight, sweep
from bise_ppl.core.kappa import kappa
from bise_ppl.core.psis import psis

__all__ = [
    "BiseError",
    "Pool",
    "Run",
    "UnreliableWarning",
    "estimate",
    "estimate_array",
    "expect",
    "kappa",
    "load",
    "psis",
    "report",
    "reweight",
    "save",
    "sweep",
    "table",
    "to_arviz",
]
