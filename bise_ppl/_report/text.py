"""Numbers with no more digits than their errors allow, and lines of them."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

WIDTH = 100
MISSING = "-"
MEND_FIRST = "Do not use these numbers: mend the fault above first."
UNPROBED = "the probe did not look for mass that no draw reached"
# Sensitivities have no error of their own. They are read against a threshold of 0.05.
SENSITIVITY_PRECISION = 0.005
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\^{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Column(NamedTuple):
    """A heading and then its cells, padded to one width."""

    cells: list[str]
    numeric: bool


def as_latex(words: str) -> str:
    """Text that LaTeX prints as it is written."""
    return re.sub(r"[\\~^<>|$_%&#{}]", lambda match: _LATEX.get(match[0], "\\" + match[0]), words)


def _last_place(error: float) -> int:
    """The power of ten of the last digit worth printing: the error's first, or its second after a 1."""
    first, exponent = f"{error:.1e}".split("e")
    return int(exponent) - 1 if first.startswith("1") else int(exponent)


def rounded(value: float, error: float) -> str:
    """`value` to the place where `error` sets in. One with no error, such as a constant, gets four digits."""
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else str(value)
    if not 0 < error < math.inf:
        return f"{value:.4g}"
    # float32 holds about seven digits, so no more are printed.
    place = max(_last_place(error), int(f"{value:e}".split("e")[1]) - 7 if value else -400)
    value = round(float(value), -place) + 0.0
    if -6 <= place <= 5:
        return f"{value:.{max(-place, 0)}f}"
    exponent = int(f"{value:e}".split("e")[1])
    return f"{value:.{max(exponent - place, 0)}e}" if value else "0"


def with_error(value: float, error: float) -> str:
    """Such as "4.51 ± 0.06"."""
    return f"{rounded(value, error)} ± {rounded(error, error)}" if math.isfinite(value) else MISSING


def intervals(statistics: Mapping[str, np.ndarray], ends: tuple[str, str]) -> list[str]:
    """Such as "[0.15, 7.1]", between the quantiles `ends`, for each entry of `statistics` in C order."""
    values, errors = (np.stack([statistics[kind + end].ravel() for end in ends]) for kind in ("", "mcse_"))
    # Both ends get the coarser one's decimals, as long as that leaves each about two digits.
    errors = np.fmax(errors, np.minimum(errors[::-1], np.abs(values) / 5))
    low, high = (map(rounded, *each) for each in zip(values, errors, strict=True))
    return [MISSING if MISSING in pair else f"[{', '.join(pair)}]" for pair in zip(low, high, strict=True)]


def count(number: int, noun: str) -> str:
    """Such as "1 target" or "1,000 targets"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 4 more"."""
    names = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most + 1 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _aligned(cells: Sequence[str]) -> list[str]:
    """Numbers padded so that their decimal points line up."""
    tails = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    return [cell + " " * (max(tails) - tail) for cell, tail in zip(cells, tails, strict=True)]


def flush_right(heading: str, cells: Sequence[str]) -> Column:
    """A column whose cells end in line."""
    return Column([cell.rjust(max(map(len, [heading, *cells]))) for cell in [heading, *cells]], numeric=True)


def numbers(heading: str, cells: Sequence[str]) -> Column:
    """A column of numbers, which may each have an error."""
    values, _, errors = zip(*(cell.partition(" ± ") for cell in cells), strict=True)
    tails = [f" ± {error}" if error else "" for error in errors]
    cells = [
        value + tail.ljust(max(map(len, tails))) for value, tail in zip(_aligned(values), tails, strict=True)
    ]
    return flush_right(heading, cells)


def words(heading: str, cells: Sequence[str]) -> Column:
    """A column of text."""
    cells = [cell if len(cell) <= 40 else f"{cell[:25]}...{cell[-12:]}" for cell in [heading, *cells]]
    return Column([cell.ljust(max(map(len, cells))) for cell in cells], numeric=False)


def estimates(heading: str, values: Iterable[float], errors: Iterable[float]) -> Column:
    """A column of numbers with their errors."""
    return numbers(heading, list(map(with_error, values, errors)))


def verdicts(reliable: Iterable[bool]) -> Column:
    """A column in which a failure stands out."""
    return words("verdict", ["reliable" if each else "UNRELIABLE" for each in reliable])


def side_by_side(columns: Sequence[Column]) -> list[str]:
    """The lines of a table."""
    return ["  ".join(cells).rstrip() for cells in zip(*(each.cells for each in columns), strict=True)]


def wrapped(sentence: str) -> str:
    """A sentence within the page's width, with its later lines indented."""
    return textwrap.fill(sentence, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
