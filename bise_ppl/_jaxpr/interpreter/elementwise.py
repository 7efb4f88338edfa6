"""Rules for the equations that act on each element alone. Their inputs need only broadcast together."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from scipy import special

Function = Callable[..., Any]
Rule = Callable[..., Function | None]

# `np.where` branches at each element, which from this many on is slower than a few passes without a branch.
_MANY = 2000


def _select(which: Any, no: Any, yes: Any) -> Any:
    # Most choices are checks that every element passes.
    count = np.count_nonzero(which)
    chosen, other = (yes, no) if count else (no, yes)
    is_uniform, covered = count in (0, which.size), ((), chosen.shape)
    if is_uniform and which.shape in covered and other.shape in covered:
        return chosen
    if (whole := np.broadcast(which, no, yes)).size < _MANY:
        return np.where(which, yes, no)
    if is_uniform:
        return np.broadcast_to(chosen, whole.shape)
    bits = f"u{yes.itemsize}"
    return ((no.view(bits) ^ yes.view(bits)) * which ^ no.view(bits)).view(yes.dtype)


def _log1p(x: Any) -> Any:
    """On many CPUs NumPy vectorises `log` but not `log1p`. The last term undoes the rounding of `1 + x`."""
    if x.size >= _MANY:
        rounded = 1 + x
        result = np.log(rounded) - (rounded - 1 - x) / rounded
        if not np.isnan(result).any():
            return result
    return np.log1p(x)


def _polynomial(x: Any, *coefficients: Any) -> Any:
    return reduce(lambda total, lower: total * x + lower, coefficients[::-1])


def _in_half_turns(of_degrees: Function, x: Any) -> Any:
    return of_degrees(180 * np.fmod(x, 2, dtype=float)).astype(x.dtype)


def _log_gamma(x: Any) -> Any:
    """SciPy's is negative at minus infinity."""
    return special.gammaln(np.where(x == -np.inf, np.inf, x))


_ANY_TYPE: dict[str, Function] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sign": np.sign,
    "square": np.square,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_ARITHMETIC: dict[str, Function] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "is_finite": np.isfinite,
    "nextafter": np.nextafter,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}
_TRANSCENDENTAL: dict[str, Function] = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "cos": np.cos,
    "cosh": np.cosh,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "polynomial": _polynomial,
    "pow": np.power,
    "sin": np.sin,
    "sinh": np.sinh,
    "tan": np.tan,
    "tanh": np.tanh,
}
SPECIAL: dict[str, Function] = {
    "cospi": partial(_in_half_turns, special.cosdg),
    "digamma": special.digamma,
    "erf": special.erf,
    "erf_inv": special.erfinv,
    "erfc": special.erfc,
    "lgamma": _log_gamma,
    "sinpi": partial(_in_half_turns, special.sindg),
}
# The operations whose last digits may differ from XLA's.
APPROXIMATE = frozenset([*_TRANSCENDENTAL, *SPECIAL, "rsqrt"])
# About how many times as long as an addition each element takes.
SLOWER = dict.fromkeys([*_TRANSCENDENTAL, "select_n"], 4) | dict.fromkeys([*SPECIAL, "pow", "rem"], 40)


def _types(equation: Any) -> set[np.dtype]:
    return {var.aval.dtype for var in equation.invars}


def _of_one_type(function: Function, kinds: str, equation: Any) -> Function | None:
    first, *others = _types(equation)
    return function if first.kind in kinds and not others else None


def _remainder(equation: Any) -> Function:
    if equation.outvars[0].aval.dtype.kind == "f":
        return np.fmod
    return lambda x, y: np.where(y == 0, x, np.fmod(x, y))


def _divide(equation: Any) -> Function:
    if (dtype := equation.outvars[0].aval.dtype).kind == "f":
        return np.divide
    # XLA rounds towards zero, and sets every bit where the divisor is 0.
    return lambda x, y: np.where(y == 0, ~dtype.type(0), (x - np.fmod(x, y)) // y)


def _integer_power(_: Any, *, y: int) -> Function:
    def power(x: Any, y: int) -> Any:
        # Repeated squaring is many times faster than `np.power` of a negative number.
        if y < 2:
            return 1 / power(x, -y) if y < 0 else x if y else np.ones_like(x)
        return power(x * x, y // 2) * x if y % 2 else power(x * x, y // 2)

    return partial(power, y=int(y))


def _round(_: Any, *, rounding_method: Any) -> Function:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint
    return lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _convert(equation: Any, *, new_dtype: np.dtype) -> Function:
    if equation.invars[0].aval.dtype.kind != "f" or new_dtype.kind not in "iu":
        return lambda x: x.astype(new_dtype)
    least, most = new_dtype.type(np.iinfo(new_dtype).min), new_dtype.type(np.iinfo(new_dtype).max)

    def saturating(x: Any) -> Any:
        inside = np.where(np.isnan(x), 0, x).astype(new_dtype)
        return np.where(x >= most, most, np.where(x <= least, least, inside))

    return saturating


def _bitcast(equation: Any, *, new_dtype: np.dtype) -> Function | None:
    same_width = equation.invars[0].aval.dtype.itemsize == new_dtype.itemsize
    return (lambda x: x.view(new_dtype)) if same_width else None


def _select_n(equation: Any) -> Function | None:
    return _select if len(equation.invars) == 3 and equation.invars[0].aval.dtype == bool else None


RULES: dict[str, Rule] = {
    **{name: partial(_of_one_type, function, "biuf") for name, function in _ANY_TYPE.items()},
    **{
        name: partial(_of_one_type, function, "f")
        for name, function in (_ARITHMETIC | _TRANSCENDENTAL | SPECIAL).items()
    },
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
    "div": _divide,
    "integer_pow": _integer_power,
    "rem": _remainder,
    "round": _round,
    "select_n": _select_n,
    "shift_right_arithmetic": partial(_of_one_type, np.right_shift, "i"),
}
