"""The joint density of the sites that enumerated discrete sites reach, with those summed out."""

import importlib.util
from collections.abc import Collection
from typing import Any

from bise_ppl._errors import BiseError
from bise_ppl._model import execute, sites
from bise_ppl._model.execute import Chooser, Message, Spec


def marginal_log_density(
    spec: Spec, choose: Chooser, found: dict[str, sites.Site], apart: Collection[str], nesting: int
) -> Any:
    """The log density of every site not in `apart`, summed over the enumerated ones, as the samplers find it."""
    if importlib.util.find_spec("funsor") is None:
        raise BiseError(
            "the model's discrete sites have no draws, and summing them out needs `pip install funsor`"
        )
    from numpyro import handlers
    from numpyro.contrib.funsor import config_enumerate, enum, log_density

    def continuous(site: Message) -> Any:
        return None if found[site["name"]].kind == "enumerated" else choose(site)

    def silence(site: Message) -> None:
        if site["type"] == "sample" and site["name"] in apart:
            site["fn"], site["scale"] = site["fn"].mask(False), None

    model = handlers.substitute(execute.handled(spec, continuous), substitute_fn=silence)
    model = enum(config_enumerate(model), -nesting - 1)
    return execute.run(lambda *args, **kwargs: log_density(model, args, kwargs, {})[0], spec)
