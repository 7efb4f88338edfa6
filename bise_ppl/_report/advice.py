"""A result's verdicts in words: which targets failed and why, other remarks, and what to do."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest

import numpy as np

from bise_ppl._report.text import MOST_REASONS, NOT_PROBED, UNPROBED, count, listed
from bise_ppl._report.tree import ResultTree
from bise_ppl.core.curves import stretches

# The codes of the notes that a report leaves out. The first two are redundant, since the report marks heavy
# tails and unprobed targets itself. The other two concern Bayes factors, which it does not show.
SILENT_NOTES = ("heavy_tail", "probe_off", "not_comparable", "no_evidence")
ROUTES = {
    "weights": "Weights on the runs' draws served",
    "mixture": "The runs' mixture served",
    "integrate": "Integrating out the values that lost their data served",
    "moment_match": "Importance sampling from a fitted Student-t served",
    "transport": "Transport made fresh draws",
}


def where(targets: ResultTree, chosen: np.ndarray) -> str:
    """Which targets are `chosen`, in a few words."""
    numbers = np.flatnonzero(chosen).tolist()
    if len(numbers) == 1:
        return targets.name(numbers[0])
    if len(numbers) == chosen.size:
        return f"all {len(numbers):,} targets"
    if len(targets.varied) > 1:
        return f"{count(len(numbers), 'target')}, such as {targets.name(numbers[0])}"
    axis = targets.axes[targets.varied[0]]
    texts, mask = np.array(axis.labels)[axis.order], np.ravel(chosen)[axis.order]
    if not axis.ordered:
        return f"{axis.name} = {listed(texts[mask].tolist())}"
    spans = [" to ".join(dict.fromkeys(texts[part][[0, -1]])) for part in stretches(mask)]
    return f"{axis.name} = {listed(spans)}"


def _holders(texts: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """For each distinct text, the targets that have it. The commonest text comes first."""
    holders = defaultdict(list)
    for target, own in enumerate(texts):
        for text in filter(None, own):
            holders[text].append(target)
    return dict(sorted(holders.items(), key=lambda item: -len(item[1])))


def _lower(text: str) -> str:
    return text[:1].lower() + text[1:]


def _at(targets: ResultTree, members: list[int] | np.ndarray) -> str:
    chosen = np.isin(np.arange(targets.size), members).reshape(targets.shape)
    return f" at {where(targets, chosen)}" if targets.axes else ""


def _by_fault(targets: ResultTree) -> list[list[int]]:
    """The unreliable targets, grouped by their first fault, which is the most basic one."""
    return list(_holders(codes.split(",")[:1] for codes in targets.texts("faults")).values())


def reasons(targets: ResultTree, with_remedies: bool = False) -> list[str]:
    """Sentences on which targets are unreliable, and why.

    Unless `with_remedies`, the remedy for the commonest fault is left out, because `advice` gives it.
    """
    sentences, remedies = targets.texts("reason"), targets.texts("remedy")
    kinds = _by_fault(targets)
    lines = []
    for members in kinds[:MOST_REASONS]:
        reason = sentences[members[0]]
        if remedies[members[0]] == remedies[kinds[0][0]] and not with_remedies:
            reason = reason.removesuffix(f" {remedies[members[0]]}.")
        alike = len({sentences[each] for each in members}) == 1
        # In a grid of several dims, `_at` already names the first of these targets, and the reason shown is
        # that target's. So the target need not be named again.
        example = (
            ":"
            if alike or (len(targets.varied) > 1 and len(members) < targets.size)
            else f". At {targets.name(members[0])}:"
        )
        lines.append(f"Unreliable{_at(targets, members)}{example} {_lower(reason)}")
    rest = sum(map(len, kinds[MOST_REASONS:]))
    if rest:
        lines.append(f"Unreliable for other reasons: {count(rest, 'target')}. table() gives every reason.")
    return lines


def notes(targets: ResultTree) -> list[str]:
    """The notes that bear on what a report shows."""
    kept = []
    for own, codes in zip(targets.texts("note"), targets.texts("note_codes"), strict=True):
        pairs = zip_longest(own.split("; "), codes.split("; "), fillvalue="")
        kept.append([note for note, code in pairs if not code.startswith(SILENT_NOTES)])
    holders = _holders(kept)
    lines = [
        f"Note{_at(targets, members) if len(members) < targets.size else ''}: {note}."
        for note, members in list(holders.items())[:MOST_REASONS]
    ]
    if len(holders) > MOST_REASONS:
        lines.append(f"table() gives {count(len(holders) - MOST_REASONS, 'more note')}.")
    return lines


def _routes(targets: ResultTree) -> list[str]:
    """Sentences on which route served which targets, unless plain weights served them all."""
    # A result of `combine` mixes several targets into one, and lists all their routes with commas between.
    holders = _holders(routes.split(",") for routes in targets.texts("route"))
    if holders.keys() <= {"weights"}:
        return []
    some = " for some parts" if len(holders) > 1 and not targets.axes else ""
    return [
        f"{ROUTES.get(route, f'The route {route!r} served')}{_at(targets, members)}{some}."
        for route, members in holders.items()
    ]


def heavy_tails(heavy: list[str]) -> list[str]:
    """A footnote that explains the star on the `heavy`-tailed quantities, if there are any."""
    return [f"* Heavy tail, so the mean and sd have no valid error bar: {listed(heavy)}."] if heavy else []


def remarks(targets: ResultTree, heavy: list[str]) -> list[str]:
    """All that a reader must know besides the numbers. `heavy` names the quantities with heavy tails."""
    lines = reasons(targets)
    if targets.has_base and not targets.base_reliable:
        lines.append("The base target is unreliable, and so is every shift from it.")
    lines += heavy_tails(heavy)
    unprobed = np.flatnonzero(targets.verdicts == NOT_PROBED)
    if len(unprobed):
        lines.append(f"Not probed{_at(targets, unprobed)}: {UNPROBED}.")
    return lines + _routes(targets) + notes(targets)


def advice(targets: ResultTree, heavy: list[str]) -> str:
    """One sentence on the most pressing thing to do. It says that all is well only if no remark warns."""
    failed = int((~targets.reliable).sum())
    if failed:
        kinds = _by_fault(targets)
        remedy = targets.texts("remedy")[kinds[0][0]] if kinds else ""
        which = f"the {count(failed, 'unreliable target')}" if targets.reliable.any() else "these numbers"
        return f"Do not use {which}: {_lower(remedy) or 'refit instead'}."
    if targets.has_base and not targets.base_reliable:
        return "Do not use the shifts: choose a base nearer the runs, or add a run there."
    if NOT_PROBED in targets.verdicts:
        was_off = any("probe_off" in codes.split("; ") for codes in targets.texts("note_codes"))
        remedy = "leave out probe=False" if was_off else "set probe= to a larger number of gradients"
        return f"The check for missing mass was not made in full: {remedy}."
    noted = len(notes(targets))
    weigh = f"weigh the {'note' if noted == 1 else 'notes'} above"
    if heavy:
        rest = f", and {weigh}" if noted else "; the rest can be used as it stands"
        return f"Quote quantiles rather than means for {listed(heavy)}{rest}."
    if noted:
        return f"No check failed, but {weigh} before you rely on these numbers."
    which = "All targets" if targets.size > 1 else "The target"
    return f"{which} passed every check, so no refit is needed."
