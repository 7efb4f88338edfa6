"""The rules that give each site its `Role`, from what its density reads in the traced model."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._jaxpr.origins import Origin, Origins
from bise_ppl._model import observations
from bise_ppl._model.parts import Parts, Role, rows_key
from bise_ppl._model.sites import Site
from bise_ppl._model.tracer import ABSENT, KEY
from bise_ppl._types import Shape

# If a site's density does not show whether it is a prior or a likelihood, these words in the site's name
# decide.
_PRIOR_WORDS = re.compile("prior|penalty|constraint", re.IGNORECASE)
_LIKELIHOOD_WORDS = re.compile("likelihood|log_?lik", re.IGNORECASE)
# Scalar sites such as `z_1`, `z_2`, ... count as one array if there are at least this many. The number is a
# judgement: fewer are mostly coefficients that were named by hand, as `phi1` and `phi2` are.
_FEWEST_IN_A_LOOP = 5


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_same_rows(factor: Site, factor_shape: Shape, host: Site, host_shape: Shape) -> bool:
    """Whether a factor has a term for each row of the site `host`, or for each value in those rows."""
    if math.prod(factor_shape) < 2 or factor_shape not in (host_shape, host.shape):
        return False
    own, other = (set(filter(None, site.plates)) for site in (factor, host))
    return not own or not other or own == other


@dataclass(frozen=True)
class Reading:
    """Works out the role of each site of one traced model.

    The sites in `resized` have values that are drawn afresh. `examples` are values for the traced settings.
    """

    sites: Mapping[str, Site]
    graph: Graph
    resized: Collection[str]
    examples: Mapping[str, ArrayLike]

    def parts(self) -> Parts:
        """The model's `Parts`. Latent sites get their roles first, then observed sites, then factors."""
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
        if any(role in (Role.ROWS, Role.SUMMED) for role in roles.values()):
            roles |= {name: Role.PREDICTION for name in self._unobserved() if roles[name] is Role.HIERARCHY}
        roles = {name: roles[name] for name in self._terms}
        imputed = {name: np.any(list(cells.values()), axis=0) for name, cells in self._imputed.items()}
        subjects = {
            name: self._supplied_by(name, role)
            for name, role in roles.items()
            if role in (Role.PRIOR, Role.HIERARCHY, Role.AMBIGUOUS) and not self._has_prior(name)
        }
        return Parts(roles, hosts, lookalikes, subjects, imputed, self._improper(roles))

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

    def _values_in(self, names: Iterable[str]) -> int:
        return sum(map(self._size, names))

    def _has_array(self, names: Iterable[str]) -> bool:
        return any(self._size(name) > 1 for name in names)

    def _row_count(self, name: str) -> int:
        return math.prod(self._shape(name))

    def _shape(self, name: str) -> Shape:
        """The shape of a site's rows."""
        return self.graph.shapes[rows_key(self.graph, name)].shape

    def _reads(self, name: str) -> frozenset[str]:
        """The latent sites that a site's density reads."""
        return self.graph.depends_on(("term", name)) & self._latents

    def _in_value(self, name: str) -> frozenset[str]:
        """The latent sites of which an observed site's value is a function."""
        # An observed value inside a `cond` reads the latent values that choose the branch, but is still data.
        # So continuous latent sites count only if the observed value varies continuously with latent values.
        origin = self._origins.get(("observed", name), Origin())
        return frozenset(
            site for site in origin.latents & self._latents if origin.varies or self.sites[site].discrete
        )

    def _location(self, name: str) -> Origin:
        """What the location of a site's distribution is computed from. Most families have no location."""
        return self._origins.get(("location", name), Origin(zero=True))

    def _subjects(self, name: str) -> frozenset[str]:
        """The latent sites for which the observed site or factor `name` may be supplying a density."""
        if self.sites[name].kind != "observed":
            return self._reads(name)
        return self._in_value(name) or self._location(name).latents & self._latents

    def _supplied_by(self, name: str, role: Role) -> frozenset[str]:
        """The latent sites whose prior may be the observed site or factor `name`, which has that `role`.

        A hierarchy's term is the prior of the arrays that it reads, and not of their location and scale.
        """
        subjects = self._subjects(name)
        arrays = frozenset(site for site in subjects if self._size(site) > 1)
        return arrays if role is Role.HIERARCHY and arrays else subjects

    @cached_property
    def _origins(self) -> dict[Key, Origin]:
        # To detect a non-centred site, we record the size of the largest array that can count as its scale. A
        # normal site may have a scale for each of its values, as in a horseshoe prior. A site of positive
        # values must be multiplied by a smaller array, since otherwise the site itself is the scale.
        largest_scale = {
            name: self._size(name) - self.sites[name].constrained
            for name in self._latents
            if self._may_be_standard(name)
        }
        inputs = {name: self._origin_of_input(name, name in largest_scale) for name in self.graph.inputs}
        return self.graph.follow(Origins(largest_scale), inputs)

    def _may_be_standard(self, name: str) -> bool:
        """Whether a site could hold *standard draws*, the `z` of a non-centred `mu + tau * z`.

        It must be an array, or one of many sites that a loop names like `z_1`, `z_2`, ...
        """
        if not self.sites[name].scale_family:
            return False
        return self._size(name) > 1 or self._stems[_stem(name)] >= _FEWEST_IN_A_LOOP

    @cached_property
    def _stems(self) -> Counter[str]:
        return Counter(map(_stem, self._latents))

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
        is_filler = any(name in by_filler for by_filler in self._imputed.values())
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
        """The sites that a reparameteriser added in place of the site `name`."""
        return [added for added, site in self.sites.items() if site.stands_for == name]

    def _is_non_centred(self, name: str) -> bool:
        """Whether a site holds standard draws, which the model always multiplies by a latent scale."""
        site = self.sites[name]
        if name not in self._latents or not self._may_be_standard(name) or not self._location(name).zero:
            return False
        # A term that reads only this site is a part of its standard prior, as are the density of a spatial
        # field and a constraint on its sum. So it does not count as an unscaled use of the site.
        readers = [
            other
            for other in self._terms
            if other != name
            and name in self._reads(other)
            and not (self._reads(other) == {name} and (site.flat or self._row_count(other) == 1))
        ]
        # If no density reads the site, it may be used only in a forecast. Then we look at how the values of
        # other sites use it.
        keys = [("term", other) for other in readers] or [
            key for key in self.graph.keys("value") if key[1] != name and name in self.graph.depends_on(key)
        ]
        origins = [self._origins[key] for key in keys]
        if not origins or any(name in origin.unscaled | origin.used for origin in origins):
            return False
        # Coefficients with a scale of their own are no standard draws, even if the model divides them by a
        # latent value, as a Weibull regression does.
        key = "scale", name
        has_scale = key in self.graph.ids and not site.flat
        return not has_scale or bool(np.all(observations.value_of(self.graph, key, self.examples) == 1))

    @cached_property
    def _flat(self) -> frozenset[str]:
        """The latent sites that have flat priors, except missing data and sites added by `reparam`."""
        flat = (name for name in self._latents if self.sites[name].flat and not self.sites[name].stands_for)
        return frozenset(flat).difference(*self._imputed.values())

    def _unobserved(self) -> list[str]:
        """The latent sites on which no observed site or `factor` depends, even through other latent sites."""
        needed: set[str] = set()
        found = {site for name in self._terms if not self._has_prior(name) for site in self._reads(name)}
        while found:
            needed |= found
            found = {parent for name in found if name in self._terms for parent in self._reads(name)} - needed
        latent = filter(self._has_prior, self._terms)
        return [name for name in latent if needed.isdisjoint([name, *self._stand_ins(name)])]

    def _improper(self, roles: Mapping[str, Role]) -> tuple[str, ...]:
        """The sites whose priors need not integrate to one."""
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
    def _imputed(self) -> dict[str, dict[str, np.ndarray]]:
        """Which elements of the data are missing, and are filled in by a latent site.

        `result[observed][latent]` is a mask of the elements of `observed` that hold values of `latent`.
        """
        imputed = {}
        for name in filter(self._holds_data, self._of_kind("observed")):
            merged = self._origins["observed", name].fillers
            filled = {
                latent: observations.filled_by(
                    self.graph, self.sites, name, latent, self.examples, is_merged=latent in merged
                )
                for latent in sorted(self._in_value(name))
            }
            filled = {latent: cells for latent, cells in filled.items() if cells.any()}
            # An imputed value may depend on parameters too. So if some of its latent sites have flat priors,
            # only those count as the missing data.
            flat = {latent: cells for latent, cells in filled.items() if self.sites[latent].flat}
            if filled:
                imputed[name] = flat or filled
        return imputed

    def _holds_data(self, name: str) -> bool:
        """Whether an observed value is a constant, or is computed from an array of data."""
        return not self._in_value(name) or self._origins["observed", name].data > 0

    def _is_pinned(self, name: str) -> bool:
        """Whether a site observes only zeros, or only ones, around a location that has latent values."""
        key = "observed", name
        if self._in_value(name) or not self._location(name).latents:
            return False
        return self._origins[key].zero or bool(np.all(self.graph.constant(key) == 1))

    def _may_be_prior(self, name: str) -> bool:
        """Whether the constants in an observed site's value could belong to a prior, and not be data."""
        latents = self._in_value(name)
        if not latents or name in self._imputed:
            return self._is_pinned(name)
        # The value is like `(b - means) / sds` for a flat `b`, or like a weighted sum of effects.
        has_few_constants = self._origins["observed", name].data <= self._values_in(latents)
        return has_few_constants and (latents <= self._flat or self._row_count(name) == 1)

    def _role_of_observed(self, name: str, roles: Mapping[str, Role]) -> Role:
        if self._holds_data(name) and not self._may_be_prior(name):
            return Role.ROWS
        observed, factors = self._of_kind("observed"), self._of_kind("factor")
        if not self._holds_data(name):
            # The observed value seems to be a function of latent values alone, but so does a single datum
            # minus a latent mean. We take the site for the likelihood if the model has no other data, and the
            # latent sites involved already have priors.
            is_prior = factors or any(map(self._holds_data, observed)) or self._in_value(name) & self._flat
            return self._level(name, roles) if is_prior else Role.ROWS
        data = [other for other in observed if self._holds_data(other) and not self._may_be_prior(other)]
        data += [other for other in factors if self.sites[other].members or self._reads_many_constants(other)]
        if not data:
            return Role.ROWS
        if self._in_value(name):
            return self._by_name(name, roles)
        return self._role_of_pinned(name, data, roles)

    def _role_of_pinned(self, name: str, data: list[str], roles: Mapping[str, Role]) -> Role:
        """The role of a site that observes only zeros or only ones. The sites `data` surely hold data."""
        location, latents = self._location(name), self._subjects(name)
        is_zero, is_array = self._origins["observed", name].zero, self._row_count(name) > 1
        noise = self._reads(name) - latents
        if any(noise & self._reads(other) for other in data) or location.data > self._values_in(latents):
            # The site shares a parameter such as `sigma` with other data, or its location is a residual such
            # as `y - mu`.
            return Role.ROWS
        is_plain_sum = location.summed and not location.tables
        if is_zero and self._has_array(latents) and not location.data and (is_array or is_plain_sum):
            # Continuous data are never all exactly 0, and a plain sum of effects is no measurement. So the
            # site states a prior: on the differences of a random walk or a spatial field, or as a soft
            # constraint on a sum of effects.
            return self._level(name, roles)
        if all(self.sites[other].kind == "observed" and self._row_count(other) == 1 for other in data):
            # The model observes its data one by one, and this datum happens to be 0 or 1.
            return Role.ROWS
        is_doubtful = (self._has_array(latents) or latents & self._flat) if is_zero else location.summed
        return self._by_name(name, roles) if is_doubtful else Role.ROWS

    def _by_name(self, name: str, roles: Mapping[str, Role]) -> Role:
        """The role that a site's name suggests, or `AMBIGUOUS` if it suggests neither role or both."""
        is_prior, is_likelihood = (bool(words.search(name)) for words in (_PRIOR_WORDS, _LIKELIHOOD_WORDS))
        if is_prior == is_likelihood:
            return Role.AMBIGUOUS
        if is_prior:
            return self._level(name, roles)
        return Role.ROWS if self.sites[name].kind == "observed" else self._as_likelihood(name)

    def _role_of_joint(self, name: str) -> Role:
        """The role of the joint term that replaces all the sites that depend on summed-out sites."""
        if not self.sites[name].members:
            return Role.HIERARCHY
        return Role.ROWS if self.graph.shapes["term", name].size > 1 else Role.SUMMED

    def _level(self, name: str, roles: Mapping[str, Role]) -> Role:
        """`PRIOR` or `HIERARCHY`, for an observed site or a factor that is known not to be a likelihood."""
        reads = self._reads(name)
        if any(roles.get(site) is Role.HIERARCHY for site in self._subjects(name)):
            return Role.HIERARCHY
        is_joint_prior = reads == self._subjects(name) <= self._flat and not self._has_array(reads)
        return Role.HIERARCHY if self._origin(name).coupled and not is_joint_prior else Role.PRIOR

    # The methods below decide the roles of factors.

    def _decide_factors(
        self, factors: list[str], roles: dict[str, Role]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Add the roles of `factors` to `roles`, and return the `hosts` and `lookalikes` of `Parts`."""
        hosts: dict[str, str] = {}
        lookalikes: dict[str, str] = {}

        def join_rows(name: str) -> bool:
            """Give a factor its role if its terms line up with some site's rows, and say whether they do."""
            host = self._host(name, roles)
            if host is not None and self._could_be_more_rows(name, host):
                roles[name], lookalikes[name] = Role.ROWS, host
            elif host is not None:
                roles[name], hosts[name] = Role.ROW_TERM, host
            return host is not None

        def has_data() -> bool:
            return any(role in (Role.ROWS, Role.SUMMED) for role in roles.values())

        # The factors that plainly hold data are decided first, since the rules for the rest ask whether the
        # model has other data. Constants come last, so that they can join the rows of any other factor.
        constants = [name for name in factors if not self._origin(name).latents]
        undecided = [name for name in factors if name not in constants]
        for name in undecided:
            if not join_rows(name) and self._reads_many_constants(name):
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
        is_transformed = self._in_value(host) & origin.latents
        return not (share_a_plate or share_a_scan or is_transformed)

    def _reads_many_constants(self, name: str) -> bool:
        """Whether a factor reads an array of constants that outnumber its latent values. No prior does."""
        return self._origin(name).data > self._values_in(self._reads(name))

    def _as_likelihood(self, name: str) -> Role:
        return Role.ROWS if self._row_count(name) > 1 else Role.SUMMED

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
        """The role of a factor that reads few constants or none. `data` are the sites that hold data."""
        origin, reads = self._origin(name), self._reads(name)
        flat = reads & self._flat
        if not origin.varies and not origin.data and reads:
            # The factor does not vary with the latent values except to rule some of them out, so it is a
            # constraint and not a likelihood.
            return self._level(name, roles)
        if not data:
            return self._by_name(name, roles) if flat else self._as_likelihood(name)
        if observations.is_never_negative(self.graph, name, self.examples):
            # This may be the constant of a truncated likelihood, or Jeffreys's prior for a probability.
            return self._by_name(name, roles)
        if self._has_array(flat):
            # With no array of constants, a factor that ties sites together or uses a table of neighbours is
            # hierarchy. Any other may be a prior, or hold estimates from an earlier study.
            is_structure = not origin.data and (origin.coupled or origin.tables)
            is_prior = is_structure or not self._favours_a_value(name)
            return self._level(name, roles) if is_prior else self._by_name(name, roles)
        if self._row_count(name) > self._values_in(reads):
            return self._as_likelihood(name)
        if origin.data or origin.tables:
            return Role.ROWS if origin.data and self._row_count(name) > 1 else self._by_name(name, roles)
        if self._has_array(reads):
            # A factor that reads a latent array and no data is a penalty or a soft constraint, unless it may
            # be a statistic about one element or a sum.
            is_prior = origin.coupled or not self._favours_a_value(name)
            return self._level(name, roles) if is_prior else self._by_name(name, roles)
        # The factor reads only scalars. It may be the likelihood of summary statistics if it ties together
        # values on which the other data also depend. It may be a summed Jacobian if those values transform
        # the data.
        is_like_data = origin.coupled and any(reads <= self._reads(site) for site in data)
        is_like_jacobian = any(reads <= self._in_value(site) for site in data)
        is_prior = bool(flat) and not (is_like_data or is_like_jacobian or self._favours_a_value(name))
        return self._level(name, roles) if is_prior else self._by_name(name, roles)

    def _favours_a_value(self, name: str) -> bool:
        """Whether a factor peaks at some value of a latent site, other than 0 or a bound.

        The likelihood of a summary statistic has such a peak, but so does an informative prior, and the two
        cannot be told apart. So only a factor with no such peak is sure to be a prior.
        """
        sites = sorted(self._reads(name) & self._flat or self._reads(name))
        return any(observations.has_peak(self.graph, name, site, self.examples) for site in sites)
