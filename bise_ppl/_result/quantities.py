"""One way to name a quantity: a site such as "tau", or an element such as "theta[0]" or "theta[Ohio]"."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, RequestError, unknown_name
from bise_ppl._result.elements import Dim, position_of
from bise_ppl._result.labels import legal
from bise_ppl._types import Names


@dataclass(frozen=True)
class Quantity:
    """One number in each draw: the element of `site` at `index`."""

    name: str
    site: str
    index: tuple[int, ...]


def unknown_statistic(name: str, known: Iterable[str]) -> BiseError:
    """The error for a statistic that a result lacks.

    "median" has its own message, because a suggestion based on spelling would be "mean".
    """
    if name == "median":
        return RequestError("Unknown statistic 'median'. It is called 'q50'.")
    return unknown_name("statistic", name, known)


def stacked(group: xr.Dataset, quantities: Sequence[Quantity]) -> np.ndarray:
    """Some quantities' values, along a last axis. A site's own dims come last in every group."""
    arrays: dict[str, Any] = {site: group[site].values for site in {each.site for each in quantities}}
    return np.stack([arrays[each.site][(..., *each.index)] for each in quantities], axis=-1)


@dataclass(frozen=True)
class Sites:
    """Finds quantities by name in a result's `group`. Each variable has `leading` dims before its own."""

    group: xr.Dataset
    leading: int

    def _dims(self, site: str) -> list[Dim]:
        return [Dim(str(dim), self.group[dim].values) for dim in self.group[site].dims[self.leading :]]

    @cached_property
    def elements(self) -> dict[str, list[Quantity]]:
        """Each site's quantities, named by their labels."""
        elements = {}
        for site in map(str, self.group.data_vars):
            words = [dim.words for dim in self._dims(site)]
            indices = np.ndindex(*map(len, words))
            elements[site] = [
                Quantity(f"{site}[{', '.join(own)}]" if own else site, site, index)
                for own, index in zip(product(*words), indices, strict=True)
            ]
        return elements

    def _named(self, name: object) -> list[Quantity]:
        if not isinstance(name, str):
            raise BiseError(f'A quantity is named by a string, such as "tau" or "theta[0]", not {name!r}.')
        if legal(name) in self.elements:
            return self.elements[legal(name)]
        for site in self.elements:
            if legal(name).startswith(f"{site}[") and name.endswith("]"):
                index = position_of(name, site, self._dims(site))
                return [each for each in self.elements[site] if each.index == index]
        raise unknown_name("quantity", name, self.elements)

    def pick(self, var_names: Names | None) -> list[Quantity]:
        """The quantities that `var_names` names, in its order. `None` is all of them."""
        if var_names is None:
            chosen = [each for elements in self.elements.values() for each in elements]
        else:
            names = var_names if np.iterable(var_names) and not isinstance(var_names, str) else [var_names]
            chosen = list(dict.fromkeys(each for name in names for each in self._named(name)))
        if not chosen:
            raise BiseError(f"No quantity is chosen. Name some of: {', '.join(self.elements) or 'none'}.")
        return chosen

    def of_one(self, var_name: str | None) -> list[Quantity]:
        """The quantities of the one site or element that `var_name` names. `None` will do for a lone site."""
        if var_name is None and len(self.elements) > 1:
            raise BiseError(f"The result has several sites. Name one of: {', '.join(self.elements)}.")
        return self.pick(None if var_name is None else [var_name])

    def array(self, var_name: str) -> xr.DataArray:
        """A whole site with its own dims, or one element without them."""
        first = self.of_one(var_name)[0]
        site = self.group[first.site]
        if legal(var_name) == first.site:
            return site
        return site.isel(dict(zip(site.dims[self.leading :], first.index, strict=True)), drop=True)

    def one(self, var_name: str | None) -> Quantity:
        """The quantity that `var_name` names. `None` will do where there is only one."""
        chosen = self.of_one(var_name)
        if len(chosen) > 1:
            examples = " or ".join(repr(each.name) for each in shortlist(chosen, 2))
            raise BiseError(f"{chosen[0].site!r} has {len(chosen)} elements. Name one, such as {examples}.")
        return chosen[0]


def shortlist(quantities: Sequence[Quantity], most: int) -> list[Quantity]:
    """At most `most` quantities, in order. Sites take turns, so that a large site cannot fill the list."""
    seen: dict[str, int] = {}
    turns = []
    for each in quantities:
        turns.append(seen.setdefault(each.site, 0))
        seen[each.site] += 1
    return [quantities[at] for at in np.sort(np.argsort(turns, kind="stable")[:most]).tolist()]
