"""What each site of a model is to its author: prior, hierarchy, rows of data, and so on.

NumPyro knows only latent and observed sites. `roles.py` works this account out from the traced model, and
every call that speaks of "the prior" or "the rows" takes it from here.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Graph, Key

Value = TypeVar("Value")


class Role(Enum):
    """The part that a site's density plays."""

    # The site is a top-level prior, whether it is written as a latent site, with `obs=` or as a `factor`.
    PRIOR = "prior"
    # The site is a density of latent values given other latent values, in centred or non-centred form.
    HIERARCHY = "hierarchy"
    ROWS = "rows"
    # The site is a `factor` that belongs to another site's rows, such as a Jacobian or a censored row's term.
    ROW_TERM = "row term"
    # The site is a likelihood that cannot be split into rows: a summed `factor`, a constant, or a chain of
    # summed-out sites.
    SUMMED = "summed"
    # The site's latent values stand for missing data.
    IMPUTED = "imputed"
    # The site is drawn given other latent values, and nothing observed depends on it.
    PREDICTION = "prediction"
    # A reparameteriser added the site in place of another. The replaced site is the one that counts as prior
    # or hierarchy.
    STAND_IN = "stand-in"
    # The model does not show whether the site, a `factor` or an observed site, is a prior or a likelihood.
    AMBIGUOUS = "ambiguous"


@dataclass(frozen=True)
class Parts:
    """The role of each site of one model, and how its sites belong together.

    Attributes
    ----------
    roles
        The role of each site that has a density, in the model's order.
    hosts
        For each `ROW_TERM` factor, its *host*: the site to whose rows it belongs.
    lookalikes
        For each factor that counts as separate rows but has the shape of another site's rows, that site.
    subjects
        For each observed site or factor that is no likelihood, the latent sites whose prior it may supply.
    imputed
        For each observed site that has imputed elements, a mask of those elements.
    improper
        The sites whose priors need not integrate to one, whatever powers they are given.
    """

    roles: Mapping[str, Role]
    hosts: Mapping[str, str]
    lookalikes: Mapping[str, str]
    subjects: Mapping[str, frozenset[str]]
    imputed: Mapping[str, np.ndarray] = field(compare=False)
    improper: tuple[str, ...]

    def named(self, *roles: Role) -> list[str]:
        """The sites that have one of `roles`."""
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def prior(self) -> list[str]:
        """The sites of the top-level prior."""
        return self.named(Role.PRIOR)

    @property
    def likelihood(self) -> list[str]:
        """The sites that hold data, with the ambiguous sites, which may."""
        return self.named(Role.ROWS, Role.ROW_TERM, Role.SUMMED, Role.AMBIGUOUS)

    def row_terms(self, site: str) -> list[str]:
        """The factors that belong to a site's rows."""
        return [name for name, host in self.hosts.items() if host == site]

    def with_row_terms(self, by_site: Mapping[str, Value]) -> dict[str, Value]:
        """`by_site`, with each site's power or weights copied to its `row_terms` that have none given."""
        inherited = {name: by_site[host] for name, host in self.hosts.items() if host in by_site}
        return inherited | dict(by_site)

    def refuse_ambiguous(self, way_out: str, settled: Collection[str] = ()) -> None:
        """Raise if an `AMBIGUOUS` site is not among those `settled`. The message ends with `way_out`."""
        for name in self.named(Role.AMBIGUOUS):
            if name not in settled:
                raise BiseError(
                    f"The site {name!r} could be a prior or a likelihood: nothing that it reads tells "
                    f"which. {way_out}"
                )

    def attrs(self) -> dict[str, str]:
        """The names of the sites in each main role, as text for a result's attrs."""
        lists = {
            "prior_sites": self.prior,
            "hierarchy_sites": self.named(Role.HIERARCHY),
            "likelihood_sites": self.likelihood,
            "row_sites": self.named(Role.ROWS),
        }
        return {key: ", ".join(names) for key, names in lists.items()}


def rows_key(graph: Graph, site: str) -> Key:
    """The key of the output that holds a site's log density by row.

    If `to_event` makes the whole site one event, its elements count as the rows.
    """
    is_one_event = graph.shapes["term", site].size == 1 and ("elements", site) in graph.ids
    return "elements" if is_one_event else "term", site
