"""How a request's targets are to be analysed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.settings import show
from bise_ppl._targets.change import is_number
from bise_ppl.core import estimators

# Over 10,000 times the default probe.
MOST_GRADIENTS = 10**9


@dataclass(frozen=True)
class Options:
    """`names` are the sites to summarise, or None for all, and `fn` takes their place."""

    method: str = "normalized_balanced"
    baseline: Any = 0.0
    names: Sequence[str] | None = None
    fn: Function | None = None
    groups: Sequence[str] = ()
    moment_match: bool = False
    transport: bool | str = False
    probe: bool | int = True
    seed: int = 0
    ci_prob: float | None = None

    def __post_init__(self) -> None:
        estimators.check_method(self.method)
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise BiseError(f"seed must be a whole number, 0 or more, not {show(self.seed)}.")
        if not isinstance(self.probe, Integral) or self.probe < 0:
            raise BiseError(f"probe must be True, False or a number of gradients, not {show(self.probe)}.")
        if self.probe > MOST_GRADIENTS:
            raise BiseError(
                f"probe={self.probe:,} is too many. The most gradients allowed is {MOST_GRADIENTS:,}."
            )
        if not isinstance(self.moment_match, bool | np.bool_ | Integral):
            raise BiseError(f"moment_match must be True or False, not {show(self.moment_match)}.")
        if isinstance(self.transport, np.bool_):
            object.__setattr__(self, "transport", bool(self.transport))
        if not isinstance(self.transport, bool | str) or self.transport not in (True, False, "always"):
            raise BiseError(f'transport must be True, False or "always", not {show(self.transport)}.')
        if self.ci_prob is not None and not (is_number(self.ci_prob) and 0 < self.ci_prob < 1):
            raise BiseError(f"ci_prob must lie between 0 and 1, such as 0.95, not {show(self.ci_prob)}.")

    def baselines(self, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """The baseline of every element of quantities of these shapes, end to end."""
        given = self.baseline if isinstance(self.baseline, dict) else dict.fromkeys(shapes, self.baseline)
        parts = [np.zeros(0)]
        for name, shape in shapes.items():
            try:
                parts.append(
                    np.broadcast_to(np.asarray_chkfinite(given.get(name, 0.0), float), shape).ravel()
                )
            except (TypeError, ValueError):
                raise BiseError(
                    f"The baseline for {name!r} must be finite, and fit its shape, {shape}."
                ) from None
        return np.concatenate(parts)

    def check_baseline(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a baseline that does not fit the quantities."""
        if isinstance(self.baseline, dict) and (unknown := sorted(self.baseline.keys() - shapes.keys())):
            raise unknown_name("site", unknown[0], shapes)
        self.baselines(shapes)
