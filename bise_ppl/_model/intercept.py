"""Two of NumPyro's handlers, made to behave a little differently while this package runs a model.

A model's own handlers act before any of ours, so neither job can be done by a handler. Each method is put
back when the model returns or raises. Models run only under the lock in `execute.run`, so no two threads
replace a method at once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer.reparam import Reparam

from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import private
from bise_ppl._model.messages import Message
from bise_ppl._types import Array

# An edit is a function of a site, its full name and its reparameteriser, and may change the site's
# distribution. It returns the reparameteriser to use, or None to leave the site in its own coordinates.
Edit = Callable[[Message, str, Reparam], Reparam | None]


@contextmanager
def _replaced(handler: type, method: str, replacement: Callable[..., None]) -> Iterator[None]:
    original = vars(handler)[method]
    setattr(handler, method, replacement)
    try:
        yield
    finally:
        setattr(handler, method, original)


def scale_of_zero() -> AbstractContextManager[None]:
    """Lets `handlers.scale` take 0, which is one end of any sweep over a discount. NumPyro refuses it."""
    original = handlers.scale.__init__

    def init(
        handler: handlers.scale, fn: Callable[..., object] | None = None, scale: Array | float = 1.0
    ) -> None:
        original(handler, fn, scale if is_traced(scale) else np.where(np.asarray(scale) == 0, 1.0, scale))
        handler.scale = scale

    return _replaced(handlers.scale, "__init__", init)


def _as_seen_outside(handler: handlers.reparam, site: Message) -> tuple[str, Distribution]:
    """A site's name and distribution as they will be in the scopes and plates that lie outside `handler`."""
    named = {"type": "sample", "name": site["name"]}
    shape = site["fn"].batch_shape
    for outer in private.handlers_outside(handler):
        if isinstance(outer, handlers.scope):
            outer.process_message(named)
        elif isinstance(outer, numpyro.plate):
            shape = np.broadcast_shapes(shape, (outer.subsample_size,) + (1,) * (-outer.dim - 1))
    return named["name"], site["fn"].expand(shape)


def before_reparam(edit: Edit) -> AbstractContextManager[None]:
    """A context in which `edit` is called on each site that `handlers.reparam` is about to replace.

    No handler outside `reparam` sees such a site's distribution.
    """
    original = handlers.reparam.process_message

    def process_message(handler: handlers.reparam, msg: Message) -> None:
        if msg["type"] != "sample":
            return
        config = handler.config
        reparam = config.get(msg["name"]) if isinstance(config, dict) else config(msg)
        if reparam is not None:
            written = msg["fn"]
            name, shaped = _as_seen_outside(handler, msg)
            msg["fn"] = shaped
            reparam = edit(msg, name, reparam)
            if msg["fn"] is shaped:
                # The edit changed nothing, so the unexpanded distribution is put back. The site must compute
                # exactly as it did in the run, or its terms would not cancel.
                msg["fn"] = written
            original(handlers.reparam(config={msg["name"]: reparam}), msg)

    return _replaced(handlers.reparam, "process_message", process_message)
