"""The adapters' uses of NumPyro's private names."""

from typing import Any

from numpyro import distributions as dist

from bise_ppl._model import supports


def is_masked_out(fn: Any) -> bool:
    """Whether a distribution is under `mask(False)`, which is how users write a flat prior."""
    return any(
        isinstance(layer, dist.MaskedDistribution) and layer._mask is False for layer in supports.layers(fn)
    )
