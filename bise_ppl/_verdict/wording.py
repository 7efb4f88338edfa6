"""Faults in words, for people. Programs read the codes."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from bise_ppl._faults import TOO_FAR, Fault, Faults, describe
from bise_ppl._targets.problem import Targets


def root_causes(faults: Faults) -> Faults:
    """The faults to report. If a target is invalid or impossible, its other faults follow and are dropped.

    A target whose support is wider than the runs' keeps all its faults.
    """
    for fault in (Fault.INVALID, Fault.IMPOSSIBLE):
        if fault in faults and Fault.SUPPORT not in faults:
            return {fault: faults[fault]}
    return faults


def rank(faults: Faults) -> int:
    """The position in `Fault` of a target's most basic fault. More basic faults come first."""
    return min(map(list(Fault).index, root_causes(faults)))


def remedy(faults: Faults, tried: Collection[str]) -> str:
    """What to do about the most basic of the faults, given the routes that have been `tried`."""
    first = list(Fault)[rank(faults)]
    if first is Fault.NEEDS_MIXTURE or first not in TOO_FAR:
        return first.remedy
    if "transport" in tried:
        return "Refit there"
    if "refit" in tried:
        return "Allow more runs, with max_runs="
    # Moment matching fits a Student-t, which has one mode, so it is not advised for mass that only the probe
    # saw.
    if "moment_match" in tried or first is Fault.UNSEEN_MASS:
        return first.remedy
    return f"{first.remedy}, or try moment_match=True"


def sentence(clause: str) -> str:
    """A clause with a capital and a full stop."""
    return f"{clause[:1].upper()}{clause[1:]}."


def reason(faults: Faults, advice: str) -> str:
    """Why a target is unreliable, and what to do. Empty for a reliable one."""
    return f"{sentence(describe(root_causes(faults)))} {advice}." if faults else ""


def warning(faults: Faults, advice: str) -> str:
    """The message for a lone target."""
    return f"The target is unreliable: {describe(root_causes(faults))}. {advice}."


def tally(faults: Mapping[int, Faults]) -> Faults:
    """Merge the faults of many targets, giving each fault a count and an example."""
    causes = [root_causes(faults[target]) for target in sorted(faults)]
    examples = {fault: detail for each in causes for fault, detail in each.items() if fault not in TOO_FAR}
    details = {}
    for fault, count in Counter(fault for each in causes for fault in each).items():
        how_many = f"{count} of them" if count < len(faults) else ""
        details[fault] = ", ".join(filter(None, [how_many, examples.get(fault)]))
    return details


def warning_for_many(targets: Targets, faults: Mapping[int, Faults], advice: str) -> str:
    """One message for all the unreliable targets."""
    place = targets.where(np.array(sorted(faults)))
    where = f" ({place})" if place else ""
    verb = "is" if len(faults) == 1 else "are"
    what = describe(tally(faults))
    return f"{len(faults)} of {targets.size} targets {verb} unreliable{where}: {what}. {advice}."
