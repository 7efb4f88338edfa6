"""Checks of the arguments that several studies take."""

import re

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import show
from bise_ppl._result.quantities import unknown_statistic
from bise_ppl._targets.change import as_names, as_python, is_number
from bise_ppl._types import Names
from bise_ppl.core import summaries


def listed(names: Names, option: str) -> list[str]:
    """One name, or several, as a list. An empty list is refused."""
    given = as_names(names, option)
    if not given:
        raise BiseError(f"{option} must be a name or a list of names, not {show(names)}.")
    return given


def finite_threshold(threshold: object) -> float:
    """The user's threshold as a finite float.

    It goes through its printed form, so that a float32 0.975 becomes 0.975 and not 0.97500002.
    """
    number = as_python(threshold)
    if not is_number(number) or not np.isfinite(float(number)):
        raise BiseError(f"threshold must be one finite number, not {show(threshold)}.")
    return float(str(np.asarray(threshold)[()])) if isinstance(number, float) else float(number)


def largest_share(max_share: object) -> float:
    """The user's limit on the share of the rows or groups to leave out."""
    share = as_python(max_share)
    if not is_number(share) or not 0 < share <= 1:
        raise BiseError(f"max_share must be a share of the data over 0, such as 0.1, not {show(max_share)}.")
    return float(share)


def interval_for(statistic: object) -> float | None:
    """The `ci_prob` whose interval has the quantile `statistic` as one end, such as 0.95 for "q2.5".

    None means that every result holds this statistic anyway. An unknown statistic is refused.
    """
    if not isinstance(statistic, str):
        raise BiseError(f'statistic must be a name, such as "mean" or "q2.5", not {show(statistic)}.')
    known = ["mean", "sd", *map(summaries.quantile_name, summaries.LEVELS)]
    if statistic in known:
        return None
    if re.fullmatch(r"q\d\d?(\.\d+)?", statistic) and float(statistic[1:]) not in (0, 50):
        ci_prob = round(abs(1 - float(statistic[1:]) / 50), 10)
        if statistic in summaries.interval_names(ci_prob):
            return ci_prob
    raise unknown_statistic(statistic, [*known, "q2.5", "q97.5"])
