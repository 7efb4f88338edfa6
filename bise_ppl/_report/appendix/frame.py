"""The posteriors of an appendix in one table."""

from collections.abc import Callable

import pandas as pd

from bise_ppl._report.appendix.reading import Checks
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Names


def frame(checks: Checks, of_targets: Callable[[ResultTree, Names], pd.DataFrame]) -> pd.DataFrame:
    """The tables that `of_targets` makes of the fit and of each sweep, stacked in one frame.

    Its first two columns, `check` and `change`, say where each row comes from.
    """
    names, parts = [each.name for each in checks.quantities], []
    for sweep in [checks.own, *checks.sweeps]:
        targets = sweep.targets
        part = of_targets(targets, names).iloc[:, len(targets.axes) :]
        check = "fit" if sweep is checks.own else "folds" if sweep is checks.folds else "priors"
        changes = [targets.name(target) for target in range(targets.size) for _ in names]
        parts.append(pd.concat([pd.DataFrame({"check": check, "change": changes}), part], axis=1))
    # The column order is taken from the last table first, because the fit's table has no shift columns.
    order = dict.fromkeys(name for part in parts[::-1] for name in part)
    return pd.concat(parts, ignore_index=True)[list(order)]
