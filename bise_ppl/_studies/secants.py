"""Checks of autodiff's slopes against finite differences of the model, run with plain numbers.

Autodiff does not see a jump, and a traced setting may take another branch than a plain number does. Neither
raises an error, so no slope is used until finite differences have confirmed it, draw by draw.

An "output" is the log density or a quantity. A setting's "natural change" is the unit in which `derivatives`
measures it: the prior's sd for a location, and otherwise the setting's own size.
"""

from dataclasses import dataclass

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model import coverage, density
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import SAMPLED, take
from bise_ppl._studies import numeric_settings
from bise_ppl._studies.focus import Focus
from bise_ppl._studies.numeric_settings import DENSITY, NoDerivative, NotContinuous, NumericSetting, Slopes
from bise_ppl._targets.block import Block

# The first finite-difference step changes the setting by at most this share of its natural change. It changes
# the log density by about this many nats, and the quantities by about this many sds. The value is a
# judgement: about one draw in a hundred then crosses any jump in the bulk of the posterior, while the error
# from curvature, which is about `REACH` squared, stays under the tolerance.
REACH = 0.03
# A kink or a sharp bend spoils only a long step, so these fractions of the first step are tried in turn. The
# last is about as short as float32 allows.
SHORTER = (1, 1 / 5, 1 / 25, 1 / 125)
# The first step may take no draw across a jump that lies in a tail of the posterior. So a step this many
# times as long, which moves the draws by about 0.3 sd either way, is checked for jumps only. A jump that even
# this step misses has hardly a draw near it, and so adds about as much to the derivative as one draw adds to
# its error.
LONGER = 10


def _check_support(focus: Focus, other: Program) -> None:
    """Refuse a setting that moves a bound. `Cov(f, d log p)` misses the mass that is gained or lost there."""
    few = take(focus.draws, np.linspace(0, focus.count - 1, SAMPLED).astype(int))
    for target, run in ((other, focus.program), (focus.program, other)):
        wider = list(coverage.widened(target, run, run.graph, few, focus.memory, {}))
        if wider:
            raise NoDerivative(f"it moves a bound of the support of {wider[0]!r}")


def _difference(focus: Focus, numeric: NumericSetting, value: np.ndarray) -> Slopes | None:
    """The change in each output at each draw when the setting moves to `value`.

    Quantities that do not depend on the setting are left out. None means that the model is invalid there.
    """
    other, memory = numeric_settings.moved(focus, numeric, value), focus.memory
    if other is None:
        return None
    _check_support(focus, other)
    new, old = (focus.sample.problem.forward(each).program.graph for each in (other, focus.program))
    change = density.log_density(other.density(), focus.program.density(), focus.draws, memory)
    if not np.isfinite(change).any():
        return None
    found = {DENSITY: change[:, None]}
    if any(new.ids.get(key) != old.ids[key] for key in old.keys("value")):
        own, base = focus.quantities_of(Block(np.zeros(1, int), other)), focus.quantities
        names = [
            name for name in focus.values if own.graph.ids["value", name] != base.graph.ids["value", name]
        ]
        for name, values in own.at(names, focus.draws, memory, {}).items():
            found[name] = np.subtract(values.reshape(focus.count, -1), focus.values[name], dtype=float)
    return found


@dataclass
class Line:
    """A line through a setting's value, along which slopes are compared with finite differences.

    `direction` holds a natural change for each element that moves, and zero for the others.
    """

    focus: Focus
    numeric: NumericSetting
    direction: np.ndarray

    def __post_init__(self) -> None:
        weights = self.focus.weights.values[0]
        # Only draws with appreciable weight are compared. At the other draws, even a short step may change
        # the outputs a great deal.
        self._rows = np.flatnonzero(weights > 1e-3 / len(weights))
        self._weights = weights[self._rows] / weights[self._rows].sum()

    def _kept(self, name: str, slopes: Slopes) -> np.ndarray:
        """One output's entry in `slopes`, at the draws with appreciable weight. A missing entry is zero.

        The log density's entry is centred on its median, since adding a constant to it changes nothing.
        """
        if name not in slopes:
            return np.zeros((len(self._rows), 1))
        kept = slopes[name][self._rows].astype(float)
        return kept - np.median(kept) if name == DENSITY else kept

    def along(self, slopes: Slopes, offset: np.ndarray) -> Slopes:
        """The change in each output that `slopes` predict when the setting moves by `offset`."""
        return {name: np.einsum("deq,e->dq", each, offset) for name, each in slopes.items()}

    def reach(self, changes: Slopes) -> float:
        """The length of the first step, as a fraction of `direction`. See `REACH`.

        `changes` are the changes that the slopes predict for a step of the whole `direction`.
        """
        rates = [0.0]
        for name in changes:
            rate = self._weights @ np.abs(self._kept(name, changes))
            if name != DENSITY:
                values = self._kept(name, self.focus.values)
                rate = rate / (self._weights @ np.abs(values - self._weights @ values))
            rates += rate[np.isfinite(rate)].tolist()
        # If the slopes predict no change at all, the step is long, since only a long step can then reveal a
        # jump.
        return REACH / max(1.0, *rates) if any(rates) else 0.5

    def sides(self, step: float) -> tuple[np.ndarray, list[Slopes]]:
        """Move the setting by `step * direction` both ways, and return that offset and the outputs' changes.

        The backward change is negated, to compare with the forward one. A side where the model fails is left
        out.
        """
        value, sides = self.numeric.value, []
        # The offset is rounded so that adding it to the setting's magnitude is exact. Subtracting it is then
        # exact too, so the steps to both sides are equally long.
        offset = (np.abs(value) + step * self.direction).astype(value.dtype) - np.abs(value)
        for sign in (1, -1) if offset.any() else ():
            found = _difference(self.focus, self.numeric, value + sign * offset)
            if found is not None:
                sides.append({name: sign * change for name, change in found.items()})
        return offset.astype(float), sides

    def _rounding(self, name: str) -> np.ndarray | float:
        """How large a change in one output could be from floating-point rounding alone."""
        grain = float(np.finfo(self.numeric.value.dtype).eps)
        if name == DENSITY:
            return 100 * grain
        return 4 * grain * (self._weights @ np.abs(self._kept(name, self.focus.values)))

    def _errors(self, name: str, predicted: Slopes, sides: list[Slopes]) -> np.ndarray:
        """How far one output's change differs from the `predicted` change, `(side, draw, element)`."""
        expected = self._kept(name, predicted)
        return np.stack(np.broadcast_arrays(*(self._kept(name, side) - expected for side in sides)))

    def _jumps(self, name: str, predicted: Slopes, sides: list[Slopes]) -> np.ndarray:
        """A mask `(draw, element)` of where one output jumps within the step."""
        steepest = np.abs(self._kept(name, predicted)).max(axis=0)
        if name == DENSITY and not steepest.any():
            steepest = np.abs(predicted[name][self._rows]).max(axis=0)
        # The mean of the two sides is a central difference, in which curvature cancels. A kink can at most
        # reverse a slope, so an error of over twice the steepest slope is a jump.
        central = np.abs(self._errors(name, predicted, sides).mean(axis=0))
        return ~(central <= 2 * steepest + 30 * self._rounding(name))

    def compare(self, predicted: Slopes, sides: list[Slopes]) -> tuple[Slopes, Slopes]:
        """Compare the changes that autodiff `predicted` with the finite differences to both `sides`.

        Returns two masks for each output: the elements that jump at some draw, and those whose error,
        averaged over the weighted draws, is too large.
        """
        jumps, differs = {}, {}
        for name in set(predicted).union(*sides):
            errors, rounding = self._errors(name, predicted, sides), self._rounding(name)
            size, central = self._weights @ np.abs(self._kept(name, predicted)), np.abs(errors.mean(axis=0))
            jumps[name] = self._jumps(name, predicted, sides).any(axis=0)
            differs[name] = ~(self._weights @ central <= thresholds.SLOPE_TOLERANCE * size + rounding)
            # A kink exactly at the setting's value also cancels in the central difference. So each one-sided
            # difference must be roughly right as well.
            differs[name] |= ~((self._weights @ np.abs(errors)).max(axis=0) <= size / 4 + 4 * rounding)
            if name != DENSITY:
                values = self._kept(name, self.focus.values)
                # A quantity that takes only whole values, such as a count or an indicator, can change only by
                # jumps. It is marked as jumping even if no draw lies near enough to a jump to show it.
                jumps[name] |= (values == np.round(values)).all(axis=0) & (size == 0)
                defined = np.isfinite(values).all(axis=0)
                jumps[name], differs[name] = jumps[name] & defined, differs[name] & defined
        return jumps, differs

    def _jumps_in_a_tail(self, slopes: Slopes, step: float) -> Slopes:
        """For each output, a mask of the elements that jump at only a few draws within a long `step`."""
        try:
            offset, sides = self.sides(step)
        except NoDerivative:
            return {}
        predicted, found = self.along(slopes, offset), {}
        for name in set().union(*sides):
            errors = np.abs(self._errors(name, predicted, sides).mean(axis=0))
            jumps = self._jumps(name, predicted, sides)
            # A model may also jump at another value of the setting, as under `if scale > 2`, which does not
            # affect the derivative here. That changes most draws. So a jump counts only if under a tenth of
            # the draws make it, and they hold most of the error.
            are_few = self._weights @ jumps < 0.1
            found[name] = are_few & (self._weights @ (errors * jumps) > self._weights @ errors / 2)
        return found

    def refuted(self, slopes: Slopes) -> Slopes:
        """For each output that fails the check, a mask of the elements whose `slopes` are contradicted."""
        reach = self.reach(self.along(slopes, self.direction))
        jumped: Slopes = {}
        pending: Slopes | None = None
        for factor in SHORTER:
            offset, sides = self.sides(reach * factor)
            if not sides:
                continue
            jumps, differs = self.compare(self.along(slopes, offset), sides)
            if pending is None:
                jumped, pending = jumps, differs
            for name in pending.keys() & jumps.keys():
                jumped[name] = jumped[name] | (jumps[name] & pending[name])
                pending[name] = pending[name] & differs[name] & ~jumped[name]
            if jumped[DENSITY].any() or not any(each.any() for each in pending.values()):
                break
        if pending is None:
            raise NotContinuous("the model does not run at nearby values")
        failed = {name: jumped[name] | pending[name] for name in pending}
        if reach <= REACH and not failed[DENSITY].any():
            for name, jumps_at in self._jumps_in_a_tail(slopes, LONGER * reach).items():
                failed[name] = failed.get(name, False) | jumps_at
        return {name: where for name, where in failed.items() if where.any()}

    def secant(self, step: float) -> Slopes:
        """Each output's slopes `(draw, element)` by a finite difference.

        `direction` must move only one element of the setting.
        """
        offset, sides = self.sides(step)
        if not sides:
            raise NotContinuous("the model does not run at nearby values")
        return {
            name: np.asarray(sum(side.get(name, 0.0) for side in sides)) / (len(sides) * offset.sum())
            for name in set().union(*sides)
        }


def finite_slopes(focus: Focus, numeric: NumericSetting, steps: np.ndarray) -> Slopes:
    """The same slopes as `Traced.slopes`, by finite differences. `steps` are the natural changes.

    The differences use a shorter step than the one with which `Line.refuted` then checks them.
    """
    found: Slopes = {}
    for element, step in enumerate(steps):
        line = Line(focus, numeric, np.where(np.arange(len(steps)) == element, step, 0.0))
        pilot = {name: slope * step for name, slope in line.secant(REACH / 10).items()}
        for name, slope in line.secant(min(line.reach(pilot), REACH) / 10).items():
            if name not in found:
                found[name] = np.zeros((focus.count, len(steps), slope.shape[1]))
            found[name][:, element] = slope
    return found
