"""What each site of a model is to its author: prior, hierarchy, rows of data, and so on.

NumPyro knows only latent and observed sites. This account is worked out once, from what each site's density
reads in the traced program, and every call that speaks of "the prior" or "the rows" takes it from here.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TypeVar

import jax.numpy as jnp

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._jaxpr.origins import Origin, Origins
from bise_ppl._model.sites import Site
from bise_ppl._model.tracer import ABSENT, KEY
from bise_ppl._types import Shape

Value = TypeVar("Value")


class Role(Enum):
    """The part that a site's density plays."""

    # The site is a top-level prior, whether it is written as a latent site, with `obs=` or as a `factor`.
    PRIOR = "prior"
    # The site is a density of latent values given other latent values, in centred or non-centred form.
    HIERARCHY = "hierarchy"
    ROWS = "rows"
    # The site is a `factor` that belongs to another site's rows, such as a Jacobian or the term of a censored
    # row.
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
    # The site is a `factor`, and the model does not show whether it is a prior or a likelihood.
    AMBIGUOUS = "ambiguous"


@dataclass(frozen=True)
class Parts:
    """The role of each site of one model, and how its sites belong together.

    Attributes
    ----------
    roles
        The role of each site that has a density, in the model's order.
    hosts
        For each `ROW_TERM`, the site to whose rows it belongs.
    lookalikes
        For each factor that was taken for rows of its own, a site whose rows it could be part of instead.
    fillers
        For each observed site that may hold imputed values, the latent sites that those come from.
    improper
        The sites whose priors need not integrate to one, whatever powers they are given.
    unobserved
        The latent sites on which no observed site or `factor` depends.
    """

    roles: Mapping[str, Role]
    hosts: Mapping[str, str]
    lookalikes: Mapping[str, str]
    fillers: Mapping[str, frozenset[str]]
    improper: tuple[str, ...]
    unobserved: tuple[str, ...]

    @classmethod
    def of(cls, sites: Mapping[str, Site], graph: Graph, resized: Collection[str] = ()) -> "Parts":
        """Read a traced model. The sites in `resized` have values that are drawn afresh."""
        return _Reading(sites, graph, resized).parts()

    def named(self, *roles: Role) -> list[str]:
        """The sites that have one of `roles`."""
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def prior(self) -> list[str]:
        """The sites of the top-level prior."""
        return self.named(Role.PRIOR)

    @property
    def likelihood(self) -> list[str]:
        """The sites that hold data, or may."""
        return self.named(Role.ROWS, Role.ROW_TERM, Role.SUMMED, Role.AMBIGUOUS)

    def row_terms(self, site: str) -> list[str]:
        """The factors that belong to a site's rows."""
        return [name for name, host in self.hosts.items() if host == site]

    def with_row_terms(self, by_site: Mapping[str, Value]) -> dict[str, Value]:
        """Extend each site's power or weights to its rows' factors, unless those have their own."""
        inherited = {name: by_site[host] for name, host in self.hosts.items() if host in by_site}
        return inherited | dict(by_site)

    def refuse_ambiguous(self, way_out: str, settled: Collection[str] = ()) -> None:
        """Refuse if a factor that is not `settled` could be a prior or a likelihood, and give a `way_out`."""
        for name in self.named(Role.AMBIGUOUS):
            if name not in settled:
                raise BiseError(
                    f"The factor {name!r} could be a prior or a likelihood: nothing that it reads tells "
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
    """The output that holds a site's rows. Where `to_event` makes it one event, those are its elements."""
    is_one_event = graph.shapes["term", site].size == 1 and ("elements", site) in graph.ids
    return "elements" if is_one_event else "term", site


def _is_same_rows(factor: Site, factor_shape: Shape, host: Site, host_shape: Shape) -> bool:
    """Whether a factor has a term for each row of `host`, or for each value in those rows."""
    if math.prod(factor_shape) < 2 or factor_shape not in (host_shape, host.shape):
        return False
    own, other = (set(filter(None, site.plates)) for site in (factor, host))
    return not own or not other or own == other


@dataclass(frozen=True)
class _Reading:
    """Works out the role of each site from one traced model."""

    sites: Mapping[str, Site]
    graph: Graph
    resized: Collection[str]

    def parts(self) -> Parts:
        roles = {name: self._role_of_latent(name) for name in self._terms if self._has_prior(name)}
        roles |= {name: self._role_of_observed(name, roles) for name in self._of_kind("observed")}
        roles |= {name: self._role_of_joint(name) for name in self._terms if self.sites[name].summed_out}
        roles |= {name: Role.STAND_IN for name in self._terms if self.sites[name].stands_for}
        factors = [name for name in self._terms if name not in roles]
        hosts, lookalikes = self._decide_factors(factors, roles)

        # A latent site with a flat prior may get its real density from an `obs=` or a `factor`. If that
        # density is hierarchy, then a flat site with several values is hierarchy too.
        for name in self._terms:
            if roles[name] is Role.HIERARCHY and not self._has_prior(name):
                flat = [site for site in self._subjects(name) & self._flat if self._size(site) > 1]
                roles |= dict.fromkeys(flat, Role.HIERARCHY)
        unobserved = self._unobserved()
        if any(role in (Role.ROWS, Role.SUMMED) for role in roles.values()):
            roles |= {name: Role.PREDICTION for name in unobserved if roles.get(name) is Role.HIERARCHY}
        roles = {name: roles[name] for name in self._terms}
        return Parts(roles, hosts, lookalikes, self._fillers, self._improper(roles), unobserved)

    # The methods below look up facts in the traced graph.

    @cached_property
    def _terms(self) -> list[str]:
        return [name for name in self.sites if ("term", name) in self.graph.ids]

    @cached_property
    def _latents(self) -> frozenset[str]:
        return frozenset(self.sites.keys() & self.graph.inputs.keys())

    def _of_kind(self, kind: str) -> list[str]:
        return [name for name in self._terms if self.sites[name].kind == kind]

    def _has_prior(self, name: str) -> bool:
        # A deterministic site has a term only if `reparam` replaced it, and that term is its prior.
        return self.sites[name].kind in ("latent", "deterministic")

    def _size(self, name: str) -> int:
        return math.prod(self.sites[name].shape)

    def _shape(self, name: str) -> Shape:
        """The shape of a site's rows."""
        return self.graph.shapes[rows_key(self.graph, name)].shape

    def _reads(self, name: str) -> frozenset[str]:
        """The latent sites that a site's density reads."""
        return self.graph.depends_on(("term", name)) & self._latents

    def _subjects(self, name: str) -> frozenset[str]:
        """The latent sites for which the observed site or factor `name` may be supplying a density."""
        if self.sites[name].kind != "observed":
            return self._reads(name)
        # An observed value inside a `cond` reads the latent values that choose the branch, but is still data.
        # So continuous latent sites count only if the observed value varies continuously with latent values.
        origin = self._origins["observed", name]
        return frozenset(
            site for site in origin.latents & self._latents if origin.varies or self.sites[site].discrete
        )

    @cached_property
    def _origins(self) -> dict[Key, Origin]:
        # To detect a non-centred site, we record the size of the largest array that can count as its scale. A
        # normal site may have a scale for each of its values, as in a horseshoe prior. For a site of positive
        # values the multiplier must be a smaller array, since otherwise the site itself is the scale.
        largest_scale = {
            name: self._size(name) - self.sites[name].constrained
            for name in self._latents
            if self.sites[name].scale_family and self._size(name) > 1
        }
        inputs = {name: self._origin_of_input(name, name in largest_scale) for name in self.graph.inputs}
        return self.graph.follow(Origins(largest_scale), inputs)

    def _origin(self, name: str) -> Origin:
        """What a site's density is computed from. A factor's masks and weights do not count as data."""
        return self._origins.get(("log factor", name)) or self._origins["term", name]

    def _origin_of_input(self, name: str, is_standard: bool) -> Origin:
        value = self.graph.inputs[name]
        if name == ABSENT:
            return Origin()
        if name != KEY and name not in self.sites:
            # This input is a traced setting, which the model uses as it would use a constant.
            return Origin(data=value.size if value.size > 1 else 0)
        own = frozenset([name])
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return Origin(own)
        site, scale_size = self.sites[name], math.inf
        if site.support.endswith("Cholesky"):
            scale_size = value.shape[-1]
        elif site.constrained or value.size == 1:
            scale_size = value.size
        return Origin(own, varies=True, unscaled=own if is_standard else frozenset(), scale_size=scale_size)

    # The methods below decide the roles of latent sites.

    def _role_of_latent(self, name: str) -> Role:
        is_filler = any(name in fillers for fillers in self._fillers.values())
        if ("used", name) in self.graph.ids or (self.sites[name].flat and is_filler):
            return Role.IMPUTED
        return Role.HIERARCHY if self._has_parents(name) or self._is_non_centred(name) else Role.PRIOR

    def _has_parents(self, name: str) -> bool:
        """Whether a site's prior depends on other latent sites.

        A latent site that the draws lack is drawn from `KEY`, so reading `KEY` counts as such a dependence.
        """
        if ("parents", name) in self.graph.ids:
            reads = self.graph.depends_on(("parents", name))
        else:
            reads = self.graph.depends_on(("term", name)) - ({KEY} if name in self.resized else set())
        return bool(reads & {*self._latents, KEY} - {name, *self._stand_ins(name)})

    def _stand_ins(self, name: str) -> list[str]:
        return [added for added, site in self.sites.items() if site.stands_for == name]

    def _is_non_centred(self, name: str) -> bool:
        """Whether a site is an array of standard draws that is used only times a latent scale."""
        site = self.sites[name]
        if name not in self._latents or not site.scale_family or self._size(name) < 2:
            return False
        if ("location", name) in self.graph.ids and not self._origins["location", name].zero:
            return False
        readers = [other for other in self._terms if other != name and name in self._reads(other)]
        if site.flat:
            # A term that reads only this flat site, such as the density of a spatial field, is the site's
            # standard prior. So it does not count as an unscaled use of the site.
            readers = [other for other in readers if self._reads(other) != {name}]
        # If no density reads the site, it may be used only in a forecast. Then we look at how the values of
        # other sites use it.
        keys = [("term", other) for other in readers] or [
            key for key in self.graph.keys("value") if key[1] != name and name in self.graph.depends_on(key)
        ]
        origins = [self._origins[key] for key in keys]
        return bool(origins) and not any(name in origin.unscaled | origin.used for origin in origins)

    @cached_property
    def _flat(self) -> frozenset[str]:
        """The latent sites that have no density of their own, and are no missing data."""
        flat = (name for name in self._latents if self.sites[name].flat and not self.sites[name].stands_for)
        return frozenset(flat).difference(*self._fillers.values())

    def _unobserved(self) -> tuple[str, ...]:
        needed: set[str] = set()
        found = {site for name in self._terms if not self._has_prior(name) for site in self._reads(name)}
        while found:
            needed |= found
            found = {parent for name in found if name in self._terms for parent in self._reads(name)} - needed
        return tuple(
            name
            for name in self._terms
            if self._has_prior(name) and needed.isdisjoint([name, *self._stand_ins(name)])
        )

    def _improper(self, roles: Mapping[str, Role]) -> tuple[str, ...]:
        priors = [name for name, role in roles.items() if role in (Role.PRIOR, Role.HIERARCHY)]
        supplied = [name for name in priors if not self._has_prior(name)]
        improper = [
            name
            for name in self._of_kind("latent")
            if (self.sites[name].flat or self.sites[name].masked) and roles[name] is not Role.IMPUTED
        ]
        # A flat latent site, and one `obs=` statement that observes it unchanged, together make a proper
        # prior if both have the same support.
        for name in supplied:
            site = self.sites[name]
            copied = self.graph.copied_input(("observed", name)) if site.kind == "observed" else None
            is_whole = copied in self._flat and site.span and site.span == self.sites[copied].span
            if is_whole and copied in improper and not site.masked:
                improper.remove(copied)
            else:
                improper.append(name)
        return tuple(name for name in self._terms if name in improper)

    # The methods below decide the roles of observed sites.

    @cached_property
    def _fillers(self) -> dict[str, frozenset[str]]:
        fillers = {}
        for name in self._of_kind("observed"):
            if not self._subjects(name) or not self._origins["observed", name].data:
                continue
            merged = self._origins["observed", name].fillers & self._latents
            flat = frozenset(site for site in merged if self.sites[site].flat)
            if merged:
                fillers[name] = flat or merged
        return fillers

    def _holds_data(self, name: str) -> bool:
        return not self._subjects(name) or self._origins["observed", name].data > 0

    def _role_of_observed(self, name: str, roles: Mapping[str, Role]) -> Role:
        if self._holds_data(name):
            return Role.ROWS
        # The observed value seems to be a function of latent values alone, but so does a single datum minus a
        # latent mean. We take the site for the likelihood if the model has no other data, and the latent
        # sites involved already have priors.
        has_other_data = self._of_kind("factor") or any(map(self._holds_data, self._of_kind("observed")))
        return self._level(name, roles) if has_other_data or self._subjects(name) & self._flat else Role.ROWS

    def _role_of_joint(self, name: str) -> Role:
        """The role of the joint term that replaces all the sites that depend on summed-out sites."""
        if not self.sites[name].members:
            return Role.HIERARCHY
        return Role.ROWS if self.graph.shapes["term", name].size > 1 else Role.SUMMED

    def _level(self, name: str, roles: Mapping[str, Role]) -> Role:
        """Whether an observed site or a factor that is no likelihood is a top-level prior, or hierarchy."""
        reads = self._reads(name)
        if any(roles.get(site) is Role.HIERARCHY for site in self._subjects(name)):
            return Role.HIERARCHY
        is_joint_prior = reads == self._subjects(name) <= self._flat and self._values_read(name) == len(reads)
        return Role.HIERARCHY if self._origin(name).coupled and not is_joint_prior else Role.PRIOR

    # The methods below decide the roles of factors.

    def _decide_factors(
        self, factors: list[str], roles: dict[str, Role]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Add the roles of `factors` to `roles`, and return the `hosts` and `lookalikes` of `Parts`."""
        hosts: dict[str, str] = {}
        lookalikes: dict[str, str] = {}

        def join_rows(name: str) -> bool:
            """Give a factor its role, if its terms line up with some site's rows."""
            host = self._host(name, roles)
            if host is not None and self._could_be_more_rows(name, host):
                roles[name], lookalikes[name] = Role.ROWS, host
            elif host is not None:
                roles[name], hosts[name] = Role.ROW_TERM, host
            return host is not None

        def has_data() -> bool:
            return any(role in (Role.ROWS, Role.SUMMED) for role in roles.values())

        constants = [name for name in factors if not self._origin(name).latents]
        undecided = [name for name in factors if name not in constants]
        # A prior has at most a few constants for each latent value. So a factor is taken to hold data if it
        # reads more constants than latent values.
        for name in undecided:
            if not join_rows(name) and self._origin(name).data > self._values_read(name):
                roles[name] = self._as_likelihood(name)
        if not has_data():
            for name in undecided:
                if self._origin(name).data and not join_rows(name):
                    roles[name] = self._as_likelihood(name)
        data = [name for name, role in roles.items() if role in (Role.ROWS, Role.SUMMED, Role.ROW_TERM)]
        for name in undecided:
            if name not in roles and not join_rows(name):
                roles[name] = self._role_of_factor(name, data, roles)
        for name in constants:
            if not join_rows(name):
                roles[name] = Role.SUMMED
        return hosts, lookalikes

    def _could_be_more_rows(self, name: str, host: str) -> bool:
        """Whether a factor with its own data matches the rows of `host` in shape alone.

        Such a factor may hold further rows, and not be a part of the rows of `host`.
        """
        origin, site = self._origin(name), self.sites[host]
        if not origin.latents or not origin.data or site.masked:
            return False
        share_a_plate = any(self.sites[name].plates) and any(site.plates)
        share_a_scan = self.sites[name].stacked and site.stacked
        is_transformed = site.kind == "observed" and self._subjects(host) & origin.latents
        return not (share_a_plate or share_a_scan or is_transformed)

    def _values_read(self, name: str) -> int:
        return sum(map(self._size, self._reads(name)))

    def _as_likelihood(self, name: str) -> Role:
        return Role.ROWS if math.prod(self._shape(name)) > 1 else Role.SUMMED

    def _host(self, name: str, roles: Mapping[str, Role]) -> str | None:
        """The site to whose rows a factor belongs, or None.

        It is the nearest earlier site with matching rows, or failing that the nearest later one.
        """
        shape = self._shape(name)
        has_flat_subject = any(self.sites[site].shape == shape for site in self._reads(name) & self._flat)
        if has_flat_subject and not self._origin(name).data:
            # The factor holds no data, and has the shape of a flat site that it reads. So it is the prior of
            # a per-row effect, and not a part of the rows' likelihood.
            return None
        at = self._terms.index(name)
        for other in [*self._terms[:at][::-1], *self._terms[at + 1 :]]:
            has_rows = roles.get(other) is Role.ROWS
            if has_rows and _is_same_rows(self.sites[name], shape, self.sites[other], self._shape(other)):
                return other
        return None

    def _role_of_factor(self, name: str, data: list[str], roles: Mapping[str, Role]) -> Role:
        """The role of a factor that reads few constants or none, where the sites `data` hold data."""
        origin, reads = self._origin(name), self._reads(name)
        flat = reads & self._flat
        if not origin.varies and not origin.data and reads:
            # The factor does not vary with the latent values except to rule some of them out, so it is a
            # constraint and not a likelihood.
            return self._level(name, roles)
        if not data:
            return Role.AMBIGUOUS if flat else self._as_likelihood(name)
        if any(self._size(site) > 1 for site in flat):
            return self._level(name, roles)
        if math.prod(self._shape(name)) > self._values_read(name):
            return self._as_likelihood(name)
        if origin.data or origin.tables:
            is_by_row = origin.data and math.prod(self._shape(name)) > 1
            return Role.ROWS if is_by_row else Role.AMBIGUOUS
        if any(self._size(site) > 1 for site in reads):
            # A factor that reads a latent array and no data is a penalty or a soft constraint. If it held
            # data about that array, the data would be an array too.
            return self._level(name, roles)
        # The factor could be the likelihood of summary statistics from further data. Such a factor would tie
        # together latent values that the existing data also depend on.
        is_like_data = origin.coupled and any(reads <= self._reads(site) for site in data)
        return self._level(name, roles) if flat and not is_like_data else Role.AMBIGUOUS
