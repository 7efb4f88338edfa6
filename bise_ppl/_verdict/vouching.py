"""Which of a sweep's targets the probe looks at, and for which others they vouch."""

from collections.abc import Iterator

import numpy as np

from bise_ppl._engine.analysis import Analysis
from bise_ppl._engine.findings import Findings
from bise_ppl._verdict.probe import Outcome, look_at


def _cells(analysis: Analysis, findings: Findings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The targets that passed so far, by the run that serves them most and the side of it on which they lie.

    Each cell comes nearest first, with how many grid steps its targets are from the run along each axis.
    """
    design, index = analysis.design, findings.index[findings.reliable]
    if not len(index):
        return
    positions, served_by = design.positions(index), findings.get("share")[findings.reliable].argmax(axis=1)
    sides, steps = positions.copy(), np.zeros_like(positions)
    for at, axis in ((at, axis) for at, axis in enumerate(design.axes) if axis.numeric):
        places = np.array([axis.place_of(run.settings) for run in analysis.pooled.runs])
        origins = np.where(np.isnan(places), np.median(axis.labels), places)
        values = np.sort(axis.labels)
        offset = (
            np.searchsorted(values, axis.labels[positions[:, at]])
            - np.searchsorted(values, origins)[served_by]
            + 0.5
        )
        sides[:, at], steps[:, at] = offset > 0, np.abs(offset) + 0.5
    cell = np.unique(np.c_[served_by, sides], axis=0, return_inverse=True)[1].ravel()
    for members in np.split(np.lexsort((steps.sum(axis=1), cell)), np.cumsum(np.bincount(cell))[:-1]):
        yield index[members], steps[members]


def survey(analysis: Analysis, findings: Findings) -> Iterator[int]:
    """Apply rule 5 to the targets that pass the others, and yield the number settled after each cell.

    In each cell the probe looks at the farthest target along each axis and at the weakest. They vouch for the
    rest. After a failure it bisects for the nearest target that fails, and fails all beyond it. So the cost
    does not grow with the fineness of the grid.
    """
    outcomes: dict[int, Outcome] = {}

    def fails(target: int) -> bool:
        if target not in outcomes:
            outcomes[target] = look_at(analysis, target)
        return outcomes[target].rule is not None

    for members, steps in _cells(analysis, findings):
        ess, stop = findings.get("ess")[np.searchsorted(findings.index, members)], len(members)
        while stop:
            picks = {
                stop - 1,
                int(ess[:stop].argmin()),
                *(stop - 1 - steps[:stop][::-1].argmax(axis=0)).tolist(),
            }
            failed = [pick for pick in picks if fails(members[pick])]
            if not failed:
                findings.put(
                    members[:stop],
                    "diagnostics",
                    {"probed": all(outcomes[members[pick]].complete for pick in picks)},
                )
                break
            low, high = -1, min(failed)
            while high - low > max(1, len(members) // 64):
                middle = (low + high) // 2
                low, high = (low, middle) if fails(members[middle]) else (middle, high)
            rule = outcomes[members[high]].rule
            assert rule is not None
            findings.fail(members[low + 1 : stop], rule, "found by the probe" * (rule == "support"))
            findings.put(members[low + 1 : stop], "diagnostics", {"probed": True})
            stop = low + 1
        yield len(members)
