"""Names for the types that every layer uses."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

# An array that may be NumPy's, JAX's, or a JAX tracer.
Array: TypeAlias = np.ndarray | jax.Array
Shape: TypeAlias = tuple[int, ...]
# Arrays by the name of a site or of a graph's input.
Arrays: TypeAlias = Mapping[str, Array]
# A mask selects elements of an array. A plain True selects every element, and a plain False selects none.
Mask: TypeAlias = Array | bool
# One name, or several.
Names: TypeAlias = str | Sequence[str]
# The names of each site's axes.
Dims: TypeAlias = Mapping[str, Sequence[str]]
# A dict by name as the user gives it, before its values are checked: settings, priors, labels and the like.
Given: TypeAlias = Mapping[str, object]
