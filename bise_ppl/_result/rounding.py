"""Numbers with no more digits than their errors allow."""

import math

MISSING = "-"


def _last_place(error: float) -> int:
    """The power of ten of the last digit to print: the error's first digit, or its second after a 1."""
    first, exponent = f"{error:.1e}".split("e")
    return int(exponent) - 1 if first.startswith("1") else int(exponent)


def rounded(value: float, error: float) -> str:
    """`value`, rounded to the digits that `error` supports, or to four digits if it has no error."""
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
