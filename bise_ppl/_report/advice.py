"""What the verdicts of a result come to, in words."""

import re
from collections import defaultdict

import numpy as np

from bise_ppl._report.text import UNPROBED, count, listed
from bise_ppl._report.tree import ResultTree
from bise_ppl.core.curves import stretches

MOST_KINDS = 3


def where(targets: ResultTree, chosen: np.ndarray) -> str:
    """Which targets are `chosen`, in a few words."""
    numbers, varied = np.flatnonzero(chosen), [axis for axis in targets.axes if len(axis.values) > 1]
    if len(numbers) == 1:
        return targets.name(numbers[0])
    if len(numbers) == chosen.size:
        return f"all {len(numbers):,} targets"
    if len(varied) > 1:
        return f"{count(len(numbers), 'target')}, such as {targets.name(numbers[0])}"
    (axis,) = varied
    texts, mask = np.array(axis.labels)[axis.order], np.ravel(chosen)[axis.order]
    if not axis.numeric:
        return f"{axis.name} = {listed(texts[mask].tolist())}"
    spans = [" to ".join(dict.fromkeys(texts[part][[0, -1]])) for part in stretches(mask)]
    return f"{axis.name} = {listed(spans)}"


def _kinds(texts: np.ndarray, pattern: str) -> list[list[int]]:
    """The targets that have a text, grouped by what is left of it without `pattern`, the commonest first."""
    kinds = defaultdict(list)
    for target, text in enumerate(np.ravel(texts)):
        if text:
            kinds[re.sub(pattern, "", text, flags=re.DOTALL)].append(target)
    return sorted(kinds.values(), key=len, reverse=True)


def _split(reason: str) -> tuple[str, str]:
    """A reason as what is wrong, and what to do, which is its last sentence."""
    fault, _, remedy = reason.rstrip(".").rpartition(". ")
    return (fault, remedy) if fault else (remedy, "")


def _lower(text: str) -> str:
    return text[:1].lower() + text[1:]


def _at(targets: ResultTree, members: list[int] | np.ndarray) -> str:
    chosen = np.isin(np.arange(targets.reliable.size), members).reshape(targets.shape)
    return f" at {where(targets, chosen)}" if targets.axes else ""


def _faults(targets: ResultTree) -> list[list[int]]:
    """Unreliable targets by their first and most basic fault."""
    return _kinds(targets.diagnostic("reason"), r"( \(|; |\. ).*")


def _reasons(targets: ResultTree) -> list[str]:
    reasons, kinds, lines = np.ravel(targets.diagnostic("reason")), _faults(targets), []
    for members in kinds[:MOST_KINDS]:
        fault, remedy = _split(reasons[members[0]])
        alike = len(set(reasons[members])) == 1
        example = ":" if alike else f". At {targets.name(members[0])}:"
        # The advice gives the remedy for the commonest fault.
        remedy = f" {remedy}." if remedy and members is not kinds[0] else ""
        lines.append(f"Unreliable{_at(targets, members)}{example} {_lower(fault)}.{remedy}")
    if rest := sum(map(len, kinds[MOST_KINDS:])):
        lines.append(f"Unreliable for other reasons: {count(rest, 'target')}. table() gives every reason.")
    return lines


def _notes(targets: ResultTree) -> list[str]:
    holders = defaultdict(list)
    for target, text in enumerate(np.ravel(targets.diagnostic("note"))):
        # The report marks heavy tails itself, quantity by quantity.
        for note in (note for note in str(text).split("; ") if note and "has a heavy tail" not in note):
            holders[note].append(target)
    notes = sorted(holders, key=lambda note: -len(holders[note]))
    lines = [f"Note{_at(targets, holders[note])}: {note}." for note in notes[:MOST_KINDS]]
    if rest := notes[MOST_KINDS:]:
        lines.append(f"table() gives {count(len(rest), 'more note')}.")
    return lines


def _unprobed(targets: ResultTree) -> np.ndarray:
    return np.flatnonzero(targets.reliable & ~targets.diagnostic("probed").astype(bool))


def _base_fails(targets: ResultTree) -> bool:
    return targets.has_base and not targets.diagnostic("base_reliable").all()


def remarks(targets: ResultTree, heavy: list[str]) -> list[str]:
    """All that a reader must know besides the numbers. `heavy` names the quantities with heavy tails."""
    lines = _reasons(targets)
    if _base_fails(targets):
        lines.append("The base target is unreliable, and so is every shift from it.")
    if heavy:
        lines.append(f"* Heavy tail, so the mean and sd have no valid error bar: {listed(heavy)}.")
    if len(unprobed := _unprobed(targets)):
        lines.append(f"Not probed{_at(targets, unprobed)}: {UNPROBED}.")
    if len(moved := np.flatnonzero(targets.diagnostic("moment_matched"))):
        lines.append(f"Moment matching moved the draws{_at(targets, moved)}.")
    return lines + _notes(targets)


def advice(targets: ResultTree, heavy: list[str]) -> str:
    """One sentence on the most pressing thing to do."""
    failed = int((~targets.reliable).sum())
    if failed:
        kinds = _faults(targets)
        remedy = _split(np.ravel(targets.diagnostic("reason"))[kinds[0][0]])[1] if kinds else ""
        which = f"the {count(failed, 'unreliable target')}" if targets.reliable.any() else "these numbers"
        return f"Do not use {which}: {_lower(remedy) or 'refit instead'}."
    if _base_fails(targets):
        return "Do not use the shifts: choose a base nearer the runs, or add a run there."
    if len(_unprobed(targets)):
        return "The weights look sound; to check for missing mass too, set probe= to a number of gradients."
    if heavy:
        return f"Quote quantiles rather than means for {listed(heavy)}; the rest can be used as it stands."
    which = "All targets" if targets.reliable.size > 1 else "The target"
    return f"{which} passed every check, so no refit is needed."
