"""Taking up an exploration from the file that an earlier call kept."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bise_ppl._errors import BiseError
from bise_ppl._model import settings
from bise_ppl._model.execute import Spec
from bise_ppl._runs.pool import Pool
from bise_ppl._runs.run import Run
from bise_ppl._store import files, runs
from bise_ppl._targets.change import Change


def _code_of(first: Spec, changes: Iterable[Change]) -> list[Spec]:
    """A `Spec` for each distinct model, priors and settings among `changes`, ignoring plain numbers.

    A file holds no code, so a stored run must get its functions from one of these specs.
    """
    specs = {}
    for change in changes:
        model, priors = change.model or first.model, {**first.priors, **change.priors}
        values = dict(settings.leaves(first.settings)) | dict(settings.leaves(change.settings))
        others = [
            value for value in (*values.values(), *priors.values()) if not isinstance(value, int | float)
        ]
        specs[tuple(map(id, [model, *others]))] = Spec(model, values, priors=priors)
    return list(specs.values())


def _restored(stored: dict[str, Any], specs: list[Spec]) -> Run:
    """A stored run, restored with the first of `specs` that reproduces its stored log densities."""
    errors = []
    for spec in specs:
        try:
            return runs.restore(stored, spec.model, spec.settings, spec.priors)
        except BiseError as error:
            errors.append(error)
    raise errors[0]


def resumed(pool: Pool, path: Path, changes: Iterable[Change]) -> Pool:
    """`pool`, plus the runs that an earlier exploration of it saved to `path`.

    `changes` are the targets at which those runs may have been made.
    """
    kind, contents = files.read(path)
    stored = contents["runs"] if kind == "pool" else []
    if len(stored) < len(pool) or not all(
        settings.same(dict(run.recording.draws), dict(saved["draws"]))
        for run, saved in zip(pool, stored, strict=False)
    ):
        raise BiseError(
            f"{path} holds something other than an exploration from these runs. Give another path."
        )
    specs = _code_of(pool[0].recording.spec, [Change(), *changes])
    added = [_restored(saved, specs) for saved in stored[len(pool) :]]
    return pool.add(added) if added else pool
