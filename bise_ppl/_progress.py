"""Progress bars, for work that turns out to be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

# Seconds before a bar appears, so that a quick call prints nothing.
DELAY = 2.0

_innermost: ContextVar[tqdm | None] = ContextVar("innermost progress bar", default=None)


@contextmanager
def progress(label: str, total: int | None, unit: str, shown: bool) -> Iterator[tqdm]:
    """A bar that appears after `DELAY`, and is gone when the work ends."""
    # With `miniters=0`, an update of no units still redraws the bar, which `report` relies on.
    with tqdm(
        desc=label, total=total, unit=unit, delay=DELAY, miniters=0, leave=False, disable=not shown
    ) as bar:
        token = _innermost.set(bar)
        try:
            yield bar
        finally:
            _innermost.reset(token)


def report(done: float | None, text: str) -> None:
    """Show, beside the current bar, how one long unit of its work is going.

    `done` is the share of that unit which is finished, if that is known.
    """
    bar = _innermost.get()
    if bar is None:
        return
    bar.set_postfix_str(text if done is None else f"{text}, about {min(done, 0.99):.0%} done", refresh=False)
    bar.update(0)
