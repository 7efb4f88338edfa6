"""The package's error and warning categories."""

import difflib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class BiseError(ValueError):
    """Input that cannot be used. The message names the culprit and the way out."""


class RequestError(BiseError):
    """A mistake that stops the whole request, such as an unknown name. Other errors fail only one target."""


class NeedsFreshDraws(BiseError):
    """A valid target whose latent sites do not match the runs' draws, so that no reweighting can serve."""


class UnreliableWarning(UserWarning):
    """Part of a result cannot be trusted. The message says which part, and what to do."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> BiseError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = sorted(known)
    folded = {each.rpartition(".")[2].casefold(): each for each in names}
    folded |= {each.casefold(): each for each in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return RequestError(f"Unknown {kind} {name!r}.{hint} The choices are: {listed or 'none'}.")


def refuses_loose_settings(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` refuse an unknown keyword, with the advice that the model's settings go in a dict.

    Settings as keywords are the likeliest first mistake, since `mcmc.run` takes them that way.
    """
    options = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if unknown := sorted(kwargs.keys() - options.keys()):
            advice = f"A setting of the model goes in a dict, as {{{unknown[0]!r}: ...}}."
            raise BiseError(f"{unknown_name('option', unknown[0], options)} {advice}")
        return function(*args, **kwargs)

    return checked


def warn_unreliable(message: str) -> None:
    """Warn at the user's own line, however deep in the package the call is."""
    package = os.path.dirname(__file__) + os.sep
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UnreliableWarning, stacklevel=level)


def first_line(error: Exception, culprit: str) -> str:
    """The first line of an error's message. If it is not a `BiseError`, say that `culprit` raised it."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, BiseError) else f"{culprit} raised {type(error).__name__}: {line}"
