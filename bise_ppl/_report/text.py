"""Numbers with no more digits than their errors allow, and the words that all reports share."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._result.rounding import MISSING as MISSING
from bise_ppl._result.rounding import rounded as rounded

WIDTH = 100
RELIABLE, UNRELIABLE, NOT_PROBED, HEAVY_TAIL = "reliable", "unreliable", "not probed", "heavy tail"
MEND_FIRST = "Do not use these numbers: mend the fault above first."
UNPROBED = "the probe did not look for mass that no draw reached"
# A report gives at most this many reasons or notes, so that it stays within one screen.
MOST_REASONS = 3
_STATISTICS = {"q50": "median", "shift": "shift in the mean", "standardized_shift": "shift in posterior sds"}
_PARTS = {"prior": "prior", "hierarchy": "hierarchy", "likelihood": "data"}


def with_error(value: float, error: float) -> str:
    """A value with its error, such as "4.51 ± 0.06"."""
    return f"{rounded(value, error)} ± {rounded(error, error)}" if math.isfinite(value) else MISSING


def intervals(statistics: Mapping[str, np.ndarray], ends: tuple[str, str]) -> list[str]:
    """Intervals as text, such as "[0.15, 7.1]". `ends` names two quantiles, whose arrays are flattened."""
    values, errors = (np.stack([statistics[kind + end].ravel() for end in ends]) for kind in ("", "mcse_"))
    # Both ends are rounded by the larger of their two errors, as long as each keeps about two digits.
    errors = np.fmax(errors, np.minimum(errors[::-1], np.abs(values) / 5))
    # If both ends are whole numbers, as for a count, the error is raised to 2 so that no decimals are
    # printed.
    errors = np.where((values == np.round(values)).all(axis=0), np.fmax(errors, 2), errors)
    low, high = (map(rounded, *each) for each in zip(values, errors, strict=True))
    return [MISSING if MISSING in pair else f"[{', '.join(pair)}]" for pair in zip(low, high, strict=True)]


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 target" or "1,000 targets"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Names as a phrase, cut short if there are many, such as "a, b, c and 4 more"."""
    names = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most + 1 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def capitalized(sentence: str) -> str:
    """Capitalise the first letter. Unlike `str.capitalize`, this leaves the other letters alone."""
    return sentence[:1].upper() + sentence[1:]


def threshold(attrs: Mapping[Hashable, Any]) -> str:
    """A result's threshold, with all the digits that the user gave."""
    return f"{attrs['threshold']:.12g}"


def percent(share: float) -> str:
    """A share as a percentage with two digits, such as "2.9%" or "25%"."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def statistic(name: str) -> str:
    """A statistic's name in a sentence, such as "5% quantile" for `q5`."""
    if name.startswith("q") and name not in _STATISTICS:
        return f"{name[1:]}% quantile"
    return _STATISTICS.get(name, name)


def verdicts(reliable: ArrayLike, probed: ArrayLike) -> np.ndarray:
    """A word for each verdict. A target is called reliable only if it was also probed."""
    passed = np.where(np.asarray(probed, bool), RELIABLE, NOT_PROBED)
    return np.where(np.asarray(reliable, bool), passed, UNRELIABLE).astype(object)


def verdicts_of(result: pd.DataFrame | xr.Dataset) -> np.ndarray:
    """The verdicts of a result or its table. If an earlier release stored no `probed`, it counts as false."""
    return verdicts(result["reliable"], result.get("probed", False))


def unprobed(verdicts: np.ndarray) -> list[str]:
    """A list of one remark if any of the `verdicts` is "not probed", and otherwise an empty list."""
    return [f"Not probed: {UNPROBED}."] if NOT_PROBED in verdicts else []


def reasons(names: np.ndarray, kinds: np.ndarray, sentences: np.ndarray) -> list[str]:
    """Sentences on which of the `names` are unreliable, and why.

    `kinds` is each one's kind of failure, or "". Each kind is explained once, by the first of its
    `sentences`.
    """
    commonest = [kind for kind, _ in Counter(kinds[kinds != ""]).most_common()]
    lines = [
        f"Unreliable for {listed(names[kinds == kind].tolist())}. {sentences[kinds == kind][0]}"
        for kind in commonest[:MOST_REASONS]
    ]
    if len(commonest) > MOST_REASONS:
        lines.append(f"table() gives {count(len(commonest) - MOST_REASONS, 'more reason')}.")
    return lines


def left_out(**counts: tuple[int, int]) -> list[str]:
    """A footnote if a table is cut short. Each keyword is a plural noun, and gives `(shown, total)`."""
    parts = [f"{shown} of {total:,} {noun}" for noun, (shown, total) in counts.items() if shown < total]
    return [f"{' and '.join(parts)}; table() has them all"] if parts else []


def as_heading(verdict: str) -> str:
    """A verdict at the start of a heading."""
    return verdict.upper() if verdict == UNRELIABLE else verdict.capitalize()


def tally(verdicts: np.ndarray) -> str:
    """Such as "all reliable", or "3 UNRELIABLE and 5 not probed"."""
    counts = {UNRELIABLE.upper(): np.sum(verdicts == UNRELIABLE), NOT_PROBED: np.sum(verdicts == NOT_PROBED)}
    return " and ".join(f"{number:,} {word}" for word, number in counts.items() if number) or "all reliable"


def names_in(attrs: Mapping[Hashable, object], key: str) -> list[str]:
    """The names in an attribute that lists them. An element such as "b[0, 1]" is one name."""
    return list(filter(None, re.split(r", (?![^\[]*\])", str(attrs.get(key, "")))))


def _sites_by_part(attrs: Mapping[Hashable, object]) -> dict[str, list[str]]:
    sites = {words: names_in(attrs, f"{part}_sites") for part, words in _PARTS.items()}
    return {words: names for words, names in sites.items() if names}


def parts(attrs: Mapping[Hashable, object]) -> list[str]:
    """A sentence on which sites were taken for prior, hierarchy and data, if `attrs` record that."""
    clauses = [f"for the {words}: {listed(sites, 8)}" for words, sites in _sites_by_part(attrs).items()]
    return [f"Taken {'; '.join(clauses)}."] if clauses else []


def parts_in_brief(attrs: Mapping[Hashable, object]) -> list[str]:
    """What `parts` says, shortened for a footnote."""
    clauses = [
        f"{words}: {', '.join(sites[:4])}{', ...' if len(sites) > 4 else ''}"
        for words, sites in _sites_by_part(attrs).items()
    ]
    return ["; ".join(clauses)] if clauses else []


def notes(attrs: Mapping[Hashable, object]) -> list[str]:
    """The note in a result's attributes as a sentence, if there is one."""
    return [f"Note: {attrs['note']}."] if attrs.get("note") else []


def one_line(words: str) -> str:
    """Text with a space for each line break or other control character."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", words)


def wrapped(sentence: str) -> str:
    """A sentence within the page's width, with its later lines indented."""
    return textwrap.fill(sentence, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
