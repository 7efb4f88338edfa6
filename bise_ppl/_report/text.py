"""Numbers with no more digits than their errors allow, and lines of them."""

import math
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 100
MISSING = "-"
MEND_FIRST = "Do not use these numbers: mend the fault above first."
UNPROBED = "the probe did not look for mass that no draw reached"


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


def numbers(heading: str, cells: Sequence[str]) -> list[str]:
    """A column of numbers, which may each have an error."""
    values, _, errors = zip(*(cell.partition(" ± ") for cell in cells), strict=True)
    tails = [f" ± {error}" if error else "" for error in errors]
    cells = [
        value + tail.ljust(max(map(len, tails))) for value, tail in zip(_aligned(values), tails, strict=True)
    ]
    return [cell.rjust(max(map(len, [heading, *cells]))) for cell in [heading, *cells]]


def words(heading: str, cells: Sequence[str]) -> list[str]:
    """A column of text."""
    cells = [cell if len(cell) <= 40 else f"{cell[:25]}...{cell[-12:]}" for cell in [heading, *cells]]
    return [cell.ljust(max(map(len, cells))) for cell in cells]


def estimates(heading: str, values: Iterable[float], errors: Iterable[float]) -> list[str]:
    """A column of numbers with their errors."""
    return numbers(heading, list(map(with_error, values, errors)))


def verdicts(reliable: Iterable[bool]) -> list[str]:
    """A column in which a failure stands out."""
    return words("verdict", ["reliable" if each else "UNRELIABLE" for each in reliable])


def side_by_side(columns: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table."""
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def wrapped(sentence: str) -> str:
    """A sentence within the page's width, with its later lines indented."""
    return textwrap.fill(sentence, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def page(heading: str, lines: Sequence[str], remarks: Sequence[str], advice: str) -> str:
    """A heading, a table, remarks on it, and one sentence of advice."""
    parts = [
        textwrap.fill(heading, WIDTH),
        "\n".join(lines),
        "\n".join(map(wrapped, remarks)),
        wrapped(advice),
    ]
    return "\n\n".join(filter(None, parts))
