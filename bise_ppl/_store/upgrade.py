"""Upgrades for files of earlier releases: fields that results lack, and runs' powers and row weights.

This is the only code that parses our own messages. That is safe because past releases' wording is fixed.
"""

import re
from dataclasses import replace

import numpy as np
import xarray as xr

from bise_ppl._faults import Fault, to_codes
from bise_ppl._model.execute import Spec
from bise_ppl._model.parts import Role
from bise_ppl._model.program import Program
from bise_ppl._result.labels import legal

# The words that format 1 wrote in `reason` for each fault.
_FORMAT_1_FAULTS = {
    "the target is invalid": Fault.INVALID,
    "the target's support is wider than the runs'": Fault.SUPPORT,
    "the target is impossible at every draw": Fault.IMPOSSIBLE,
    "the log density is nan or +inf at some draws": Fault.UNDEFINED,
    "the draws are not their model's": Fault.MISMATCHED,
    "a run has not converged": Fault.UNCONVERGED,
    "runs that share no mass each reach a part of the target": Fault.SPLIT,
    "float32 rounds the log density too coarsely": Fault.ROUNDING,
    "the weights have a heavy tail": Fault.HEAVY_WEIGHTS,
    "too few effective draws": Fault.FEW_DRAWS,
    "the probe found target mass that no draw reached": Fault.UNSEEN_MASS,
    "a standard error is over the one asked for": Fault.IMPRECISE,
    "a quantity has a heavy tail, so its mean has no error bar": Fault.HEAVY_QUANTITY,
}


def _codes(reason: str) -> str:
    return to_codes(fault for words, fault in _FORMAT_1_FAULTS.items() if words in reason.lower())


def _remedy(reason: str) -> str:
    """The remedy in a format 1 `reason`, which is its last sentence if it has several."""
    trouble, _, remedy = reason.removesuffix(".").rpartition(". ")
    return remedy if trouble else ""


def _with_codes(diagnostics: xr.Dataset) -> xr.Dataset:
    """Diagnostics of format 1, with the `faults`, `remedy` and `route` that it lacked."""
    reasons, dims = diagnostics["reason"].values, diagnostics["reason"].dims
    routes = np.where(diagnostics["moment_matched"].values, "moment_match", "weights")
    return diagnostics.assign(
        faults=(dims, np.vectorize(_codes, otypes=[object])(reasons)),
        remedy=(dims, np.vectorize(_remedy, otypes=[object])(reasons)),
        route=(dims, routes.astype(object)),
    )


def _note_code(note: str) -> str:
    heavy = re.fullmatch(r"['\"](.*)['\"] has a heavy tail: quote its quantiles, not its mean", note)
    return f"heavy_tail:{legal(heavy[1])}" if heavy else "other"


def _with_note_codes(diagnostics: xr.Dataset) -> xr.Dataset:
    def codes(notes: str) -> str:
        return "; ".join(_note_code(note) for note in notes.split("; ") if note)

    notes = diagnostics["note"]
    return diagnostics.assign(note_codes=(notes.dims, np.vectorize(codes, otypes=[object])(notes.values)))


def upgraded(group: xr.Dataset) -> xr.Dataset:
    """One group of a stored result, with any fields added that its release did not write. None is removed."""
    # The fields, and not the file's format version, show what needs upgrading, since an old result may have
    # been opened and saved again by a later release.
    if not {"reason", "note", "moment_matched"} <= group.data_vars.keys():
        return group
    if "faults" not in group.data_vars:
        group = _with_codes(group)
    if "note_codes" not in group.data_vars:
        group = _with_note_codes(group)
    return group


def _sites_as_meant(program: Program, name: str) -> list[str]:
    """The sites to which format 2 applied a power called `name`.

    That format told "prior" from "likelihood" by each site's kind in NumPyro, and not by the model's parts.
    """
    if name not in ("prior", "likelihood") or name in program.terms:
        return [name]
    own = [site for site in program.terms if not program.sites[site].stands_for]
    latent = [site for site in own if program.sites[site].kind in ("latent", "deterministic")]
    if name == "likelihood":
        return [site for site in own if site not in latent]

    def has_parents(site: str) -> bool:
        key = ("parents", site) if ("parents", site) in program.graph.ids else ("term", site)
        stand_ins = [other for other, each in program.sites.items() if each.stands_for == site]
        return bool(program.graph.reads(key) & program.latents.keys() - {site, *stand_ins})

    return [site for site in latent if not has_parents(site)]


def spec_as_meant(program: Program) -> Spec:
    """The spec of a run of format 1 or 2, with its powers and row weights restated to give the same density.

    Two rules have changed since those formats. "prior" and "likelihood" now follow the model's parts, and a
    `factor` that belongs to a site's rows now inherits that site's power and weights. If neither rule affects
    the run, `program.spec` itself is returned.
    """
    spec, parts = program.spec, program.parts
    powers: dict[str, float] = {}
    for name, power in spec.powers.items():
        for site in _sites_as_meant(program, name):
            powers[site] = powers.get(site, 1.0) * power
    by_site = {site: power for site, power in powers.items() if not program.is_baked(site)}
    is_clear = not parts.named(Role.AMBIGUOUS)
    if spec.powers and not (is_clear and by_site == program.site_powers()):
        spec = replace(spec, powers=dict.fromkeys(parts.hosts, 1.0) | powers)
    unweighted = program.row_weights.keys() - spec.row_weights.keys()
    if unweighted:
        ones = {site: np.ones(program.sites[site].elements) for site in unweighted}
        spec = replace(spec, row_weights={**spec.row_weights, **ones})
    return spec
