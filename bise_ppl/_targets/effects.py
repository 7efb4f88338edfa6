"""Refusing settings that have no effect, since an unchanged answer would be mistaken for robustness."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import elements, settings, written
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Settings
from bise_ppl._targets import inherit
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change, is_number
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem

# A setting may matter in only one corner of a grid, so it is tried at this many targets before it is refused
# as having no effect. The number is a judgement: each try traces the model once or twice, and all the tries
# are made only when the setting is refused.
_MOST_TRIED = 24


@dataclass(frozen=True)
class _Trial:
    """Runs the model of one `target` at other settings, to see whether it still computes the same."""

    problem: Problem
    target: Program

    @property
    def source(self) -> Program:
        """The runs' own program."""
        return self.problem.origin.program

    @cached_property
    def silenced(self) -> set[str]:
        """The sites whose densities count for nothing: flat ones, and those with a power of 0."""
        flat = {name for name, site in self.target.sites.items() if site.flat}
        return flat | {name for name, power in self.target.site_powers().items() if power == 0}

    def _computation(self, program: Program) -> tuple[object, ...]:
        """What a setting may affect: the densities that count, and the quantities or predictions."""
        densities = {
            (role, site): name
            for (role, site), name in inherit.computation(program).items()
            if site not in self.silenced or role in ("value", "lower", "upper")
        }
        quantities = self.problem.forward(program).program.graph
        return densities, {key: quantities.ids[key] for key in quantities.keys("value")}

    def is_same_at(self, values: Settings) -> bool:
        """Whether the model computes the same at the settings `values` as at the target's.

        It is False if the model fails, since a failure shows that the model used the changed setting.
        """
        spec, own = replace(self.target.spec, settings=values), self.source.spec
        is_plain = not any(each.priors or each.powers or each.row_weights for each in (spec, own))
        try:
            # The model to compare with is most often the runs' own, and then its existing trace is reused.
            is_own = is_plain and spec.model == own.model and settings.same(values, own.settings)
            other = self.source if is_own else inherit.trace_like(self.source, spec)
            return self._computation(other) == self._computation(self.target)
        except Exception:
            return False

    def is_same_with(self, name: str, value: object) -> bool:
        """Whether it makes no difference to give one setting this value."""
        try:
            values = settings.assign(self.target.spec.settings, name, value)
        except (TypeError, ValueError):
            return False
        return self.is_same_at(values)

    def as_written(self) -> "_Trial | None":
        """The same target with the model's own priors, if it has others and runs without them."""
        spec = self.target.spec
        if not spec.priors and not settings.inline(spec.settings):
            return None
        try:
            return replace(self, target=inherit.trace_like(self.source, _as_written(spec)))
        except Exception:
            return None


def _as_written(spec: Spec) -> Spec:
    return replace(spec, priors={}, settings=settings.arguments(spec.settings))


def _remote_values(value: object) -> list[object]:
    """Values so unlike `value` that a model which uses the setting at all must notice one of them."""
    if is_number(value):
        return [1000 * (abs(value) + 1), value / 1000]
    return [object()]


def _overridden(name: str, target: Spec, run: Spec) -> str:
    """The error message for a setting that has no effect only because a new prior replaces what it sets."""
    culprits = [f"priors[{each!r}]" for each in target.priors] + list(
        map(repr, settings.inline(target.settings))
    )
    cause = f"The setting {name!r} has no effect, since {' or '.join(culprits)} replaces what it sets."
    undo = [f"priors={{{each!r}: None}}" for each in target.priors if each in run.priors]
    undo += [f"{{{each!r}: None}}" for each in settings.inline(run.settings)]
    if not undo:
        return f"{cause} Give only one."
    return f"{cause} The run remembers that. To undo it, give {' and '.join(undo)}."


def _why_idle(trial: _Trial, name: str, value: object, old: object) -> str | None:
    """Why setting `name` to `value` has no effect on a target, or None if it may have one.

    A setting that the model does use is let through even where this value changes nothing, as with a cutoff
    that keeps the same rows.
    """
    if settings.is_inline(trial.target.spec.settings, name):
        # An inline setting, such as "tau.scale", always changes its site's density, so it lacks an effect
        # only if the site is flat or has a power of 0. Even then it may set a bound, or be used by a
        # prediction.
        sites = [site for site in trial.silenced if name.startswith(f"{site}.")]
        is_bound = elements.whole(name).endswith((".low", ".high"))
        if not sites or is_bound or trial.problem.predict:
            return None
        return f"The setting {name!r} has no effect, since {sites[0]!r} is flat or has the power 0."
    others = _remote_values(value) if old is None else [old]
    if not all(trial.is_same_with(name, other) for other in others):
        return None
    bare = trial.as_written()
    if bare is not None and not all(bare.is_same_with(name, other) for other in others):
        return _overridden(name, trial.target.spec, trial.source.spec)
    if old is not None and not all(trial.is_same_with(name, other) for other in _remote_values(value)):
        return None
    known = dict(settings.leaves(trial.source.spec.settings))
    if elements.whole(name) not in [*known, *settings.names_of(trial.target.spec.model)]:
        return f"{unknown_name('setting', name, known)} This one changes nothing in the model."
    return (
        f"The setting {name!r} has no effect: no density and no site of the model depends on it. Leave it "
        "out, or, if the model uses it only to predict, ask for that with predict=."
    )


def _spread(targets: np.ndarray) -> list[int]:
    """A sample of `targets`: the first and the last, which are traced anyway, and others at random."""
    others = np.random.default_rng(0).choice(targets, min(len(targets), _MOST_TRIED), replace=False)
    return list(dict.fromkeys([int(targets[0]), int(targets[-1]), *others.tolist()]))


def _claims(grid: Grid) -> Iterator[tuple[str, list[int]]]:
    """Each setting that the user gave, with a sample of targets. It must have an effect at one of them."""
    everywhere = [*dict(settings.leaves(grid.fixed.settings)), *grid.datasets.stacks]
    everywhere += [axis.key for axis in grid.axes if axis.kind == "setting"]
    # Alternatives are the grid's last axis, so target `i * turns + j` is alternative `j` at point `i` of the
    # other axes.
    turns = max(len(grid.alternatives), 1)
    rounds = np.array(_spread(np.arange(grid.size // turns))) * turns
    for name in everywhere:
        if not any(f"{name}.".startswith(f"{other}.") for other in grid.checked):
            yield name, (rounds[:, None] + np.arange(turns)).ravel().tolist()
    for turn, change in enumerate(grid.alternatives.values()):
        for name, _ in settings.leaves(change.settings):
            yield name, (rounds + turn).tolist()


def _complaint(problem: Problem, name: str, targets: Iterable[int]) -> str | None:
    """Why the setting `name` has no effect at the `targets` that change it. None if it may have one."""
    complaint = None
    before = [settings.look_up(run.settings, name) for run in problem.origin.runs]
    for target in targets:
        given = problem.targets.change(target).settings
        value = given[name] if name in given else dict(settings.leaves(given)).get(name, before[0])
        # A value that one of the runs already has is not a change, so it is not tested. Where the runs differ
        # in a setting, the target is even required to give a value.
        if any(settings.same(value, old) for old in before):
            continue
        block = problem.one(target)
        if not isinstance(block, Block):
            return None
        complaint = _why_idle(_Trial(problem, block.program), name, value, before[0])
        if complaint is None:
            return None
    return complaint


def check_settings(problem: Problem, grid: Grid) -> None:
    """Refuse a setting of the model that has no effect anywhere in the grid."""
    for name, targets in _claims(grid):
        complaint = _complaint(problem, name, targets)
        if complaint is not None:
            raise BiseError(complaint)


def check_model(source: Program, change: Change, spec: Spec) -> None:
    """Refuse a new model that rewrites a prior, if a change inherited from the run would override it."""
    remembered = {
        elements.whole(name): f"priors={{{name!r}: None}}"
        for name in source.spec.priors.keys() & spec.priors.keys() - change.priors.keys()
    }
    inline = settings.inline(source.spec.settings).keys() & spec.settings.keys() - change.settings.keys()
    if change.model is None or not (remembered or inline):
        return
    old, new = (written.of_spec(_as_written(each), source.graph.x64) for each in (source.spec, spec))
    for name, parameter in itertools.chain(old.items(), new.items()):
        undo = f"{{{name!r}: None}}" if name in inline else remembered.get(parameter.site)
        if undo and not (name in old and name in new and settings.same(vars(old[name]), vars(new[name]))):
            raise BiseError(
                f"The run remembers a change to the prior of {parameter.site!r}, and the new model "
                f"writes another prior there. Repeat the change to keep it, or undo it with {undo}."
            )
