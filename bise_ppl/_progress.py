"""Progress bars, for work that turns out to be long."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

# Seconds before a bar appears, so that a quick call prints nothing.
DELAY = 2.0
# Seconds between redraws of a bar while no unit of its work ends.
TICK = 1.0

_innermost: ContextVar[tqdm | None] = ContextVar("innermost progress bar", default=None)


@contextmanager
def progress(label: str, total: int | None, unit: str, shown: bool) -> Iterator[tqdm]:
    """A bar that appears after `DELAY`, and is gone when the work ends."""
    # With `miniters=0`, an update of no units still redraws the bar. With `smoothing=0`, the time that is
    # left comes from the mean rate, which such updates do not distort.
    options = {"delay": DELAY, "miniters": 0, "smoothing": 0, "leave": False, "disable": not shown}
    with tqdm(desc=label, total=total, unit=unit, **options) as bar:
        finished = threading.Event()
        clock = threading.Thread(target=_tick, args=(bar, finished), daemon=True)
        token = _innermost.set(bar)
        if shown:
            clock.start()
        try:
            yield bar
        finally:
            finished.set()
            if shown:
                # An interrupt during a redraw leaves tqdm's lock held, so the clock may never finish.
                clock.join(TICK)
            _innermost.reset(token)


def _tick(bar: tqdm, finished: threading.Event) -> None:
    """Redraw a bar until `finished`, so that it appears even during one long step, such as compiling."""
    while not finished.wait(TICK):
        try:
            bar.update(0)
        except OSError:
            # The output was closed. tqdm has left its lock held, which would block the call's next redraw.
            bar.get_lock().release()
            return


def report(done: float | None, text: str) -> None:
    """Show, beside the current bar, how one long unit of its work is going.

    `done` is the share of that unit which is finished, if that is known.
    """
    bar = _innermost.get()
    if bar is None:
        return
    bar.set_postfix_str(text if done is None else f"{text}, about {min(done, 0.99):.0%} done", refresh=False)
    bar.update(0)
