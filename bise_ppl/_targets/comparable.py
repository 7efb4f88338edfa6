"""When targets' evidence can be compared: one rule for Bayes factors, empirical Bayes, averaging and plots.

A ratio of two normalising constants is a Bayes factor only if both targets

- observe the same values, or supply a Jacobian for their transform of those values;
- agree on which values are discrete, since a probability does not compare with a density;
- give each value the same power, scale, mask and weight;
- have priors that are proper, or the very same;
- and have the very same likelihood `factor`s, since nothing shows that a factor is normalised.

Each target has a key that records these things, so the rule can be applied to a result, or to its file.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Key
from bise_ppl._model import elements, settings, weights
from bise_ppl._model.parts import Role
from bise_ppl._model.program import Program
from bise_ppl._targets.block import Block
from bise_ppl._types import Array, Arrays

# A result stores each target's `EvidenceKey` under this name among its diagnostics.
FIELD = "evidence_key"
# This replaces the digest of the data when the model shows only a transform of them, with its Jacobian. The
# original data are then unknown, so it matches any digest.
_ANY = "*"


class EvidenceKey(NamedTuple):
    """Digests of what a target's evidence is the probability of.

    `data` and `weights` ignore the order of the values, so a model may pad, split or transpose them. `layout`
    covers the observed sites' names and shapes. If two targets have the same `layout`, they must have the
    same `order` of values too, since shuffled data are different data.
    """

    size: str
    data: str
    discrete: str
    weights: str
    layout: str
    order: str
    priors: str
    factors: str


def obstacle(keys: Iterable[str]) -> str:
    """Why the evidence of targets with these keys cannot be compared, or "" if it can.

    The words complete the sentence "The targets ...". A target that has no sample has an empty key.
    """
    parsed = [EvidenceKey(*key.split("/")) for key in set(keys) if key]

    def differ(field: str) -> bool:
        return len({getattr(key, field) for key in parsed} - {_ANY}) > 1

    orders = defaultdict(set)
    for key in parsed:
        orders[key.layout].add(key.order)
    if differ("size") or differ("data"):
        return "observe different data"
    if differ("discrete"):
        return "give their data a probability in one case and a density in another"
    if differ("weights"):
        return "give their data different powers, scales or weights, so they are not normalised alike"
    if any(len(each) > 1 for each in orders.values()):
        return "observe or weigh different rows"
    if differ("priors"):
        return "differ in a prior that is improper or not normalised"
    if differ("factors"):
        return "differ in a term whose normalising constant is unknown, such as a factor"
    return ""


def _digest(*parts: object) -> str:
    """A short hash of `parts`.

    Arrays are hashed in float32, so that the precision in which a target was traced does not matter.
    """
    digest = hashlib.sha256()
    for part in parts:
        # Adding zero below turns -0.0 into 0.0, so that the two get the same digest.
        is_array = isinstance(part, np.ndarray | np.floating | float)
        digest.update((np.asarray(part, np.float32) + 0).tobytes() if is_array else repr(part).encode())
    return digest.hexdigest()[:8]


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *arrays], dtype=np.float32)


def unnormalised_priors(program: Program, powers: Mapping[str, float | np.ndarray]) -> list[str]:
    """The sites whose priors need not integrate to one: the improper ones, and those under a power."""
    raised = {name for name, power in powers.items() if power != 1}
    raised |= {
        elements.whole(name)
        for name, power in program.spec.powers.items()
        if program.is_baked(name) and power != 1
    }
    raised -= set(program.parts.likelihood)
    # The site that `CircularReparam` adds for an angle is flat, but the angle's density over one turn is
    # proper. So those sites are not counted as unnormalised.
    names = raised.union(program.parts.improper).difference(program.angles)
    return [name for name in program.terms if name in names]


def _untransformed(values: np.ndarray, counted: np.ndarray, given: Iterable[np.ndarray]) -> np.ndarray | None:
    """The observed `values` before the model transformed them, at the `counted` cells.

    They come from the first array in `given` of which `values` is a monotone function. None means no match.
    """
    order = np.argsort(values[counted], kind="stable")
    rises = np.diff(values[counted][order]) > 0
    for setting in given:
        if setting.size == values.size:
            own = setting.reshape(values.shape)[counted]
            steps = np.diff(own[order])[rises]
            if np.all(steps > 0) or np.all(steps < 0):
                return own
    return None


@dataclass(frozen=True)
class _Keys:
    """Works out the keys of a block's targets, which share a program."""

    block: Block

    @property
    def _program(self) -> Program:
        return self.block.program

    def _latents_of(self, key: Key) -> frozenset[str]:
        graph = self._program.graph
        return graph.depends_on(key) & self._program.sites.keys() if key in graph.ids else frozenset()

    def _is_constant(self, term: str) -> bool:
        return self._program.sites[term].kind == "factor" and not self._latents_of(("term", term))

    def _shows_data(self, site: str) -> bool:
        """Whether a site's observed values, masks and scale are all data, and not functions of latents."""
        program = self._program
        if ("observed", site) not in program.graph.ids:
            return False
        is_plain = not self._latents_of(("observed", site)) or site in program.parts.imputed
        return is_plain and not self._latents_of(("multiplier", site))

    @cached_property
    def _observed(self) -> dict[str, str]:
        """The sites that pass `_shows_data`, each with the name of the term that holds its density."""
        program = self._program
        terms = program.parts.named(Role.ROWS, Role.SUMMED)
        members = {site: term for term in terms for site in program.sites[term].members or [term]}
        return {site: term for site, term in members.items() if self._shows_data(site)}

    @cached_property
    def opaque(self) -> list[str]:
        """The terms of the likelihood that are not known to be normalised."""
        program, opaque = self._program, []
        for term in program.parts.likelihood:
            host = program.parts.hosts.get(term)
            # A factor that belongs to the rows of a masked observed site is taken to be the probability of
            # the censored rows, and so counts as normalised.
            is_censoring = host in self._observed and program.sites[host].masked
            shows_data = all(site in self._observed for site in program.sites[term].members or [term])
            if not (shows_data or is_censoring or self._is_constant(term)):
                opaque.append(term)
        return opaque

    @cached_property
    def _has_jacobian(self) -> bool:
        return any(map(self._is_constant, self._program.parts.likelihood))

    def _output(self, key: Key) -> np.ndarray:
        """An output of the graph, `(target, ...)`."""
        graph, inputs = self._program.graph, self.block.inputs
        copied = graph.copied_input(key)
        if copied is not None and copied in inputs:
            return inputs[copied]
        traced = {name: inputs[name] for name in graph.reads(key) & inputs.keys()}
        # The latent inputs can be set to zero. They affect only the imputed cells, which count for nothing.
        latent = {
            name: np.zeros(graph.inputs[name].shape, graph.inputs[name].dtype)
            for name in graph.reads(key) - inputs.keys()
        }

        def at(settings: Arrays) -> Array:
            return graph.call({**latent, **settings}, [key])[key]

        if traced:
            return np.asarray(compiled.call(jax.vmap(at), traced, x64=graph.x64))
        value = graph.constant(key)
        value = np.asarray(compiled.call(at, {}, x64=graph.x64)) if value is None else value
        return np.broadcast_to(value, (len(self.block.index), *value.shape))

    @cached_property
    def _outputs(self) -> dict[Key, np.ndarray]:
        """Each observed site's values, and the factors by which its masks and `scale` multiply its terms."""
        keys = self._program.graph.keys("observed", "multiplier")
        return {key: self._output(key) for key in keys if key[1] in self._observed}

    def _arrays_given(self, row: int) -> Iterator[np.ndarray]:
        """The numeric arrays among the settings of the block's target number `row`, the traced ones first."""
        yield from (values[row] for values in self.block.inputs.values() if values.ndim > 1)
        for _, value in settings.leaves(settings.unlabelled(self._program.spec.settings)):
            if getattr(value, "ndim", 0) and np.asarray(value).dtype.kind in "fiu":
                yield np.asarray(value)

    def _cells(self, name: str, row: int, power: float) -> tuple[np.ndarray, np.ndarray]:
        """A site's observed values, and how much each of them counts."""
        program, site = self._program, self._program.sites[name]
        counts = np.full(site.elements, np.float32(power))
        if ("multiplier", name) in self._outputs:
            counts = counts * self._outputs["multiplier", name][row]
        if name in program.row_weights:
            counts = counts * weights.of_rows(name, site.elements, site.bundled, program.row_weights[name])
        for element, own_power in elements.of(name, program.spec.powers).items():
            counts[program.position(element)] *= own_power
        values = self._outputs["observed", name][row]
        return np.broadcast_arrays(values, counts.reshape(counts.shape + (1,) * site.joint_axes))

    def _very_same(self, terms: Iterable[str], row: int, powers: Mapping[str, float]) -> str:
        """A digest that two targets share only if these terms are equal at every value."""
        graph, digests = self._program.graph, []
        for term in terms:
            keys = [key for key in graph.keys("term", "lower", "upper") if key[1] == term]
            traced = sorted(self.block.inputs.keys() & frozenset().union(*map(graph.reads, keys)))
            # The term of a flat prior depends on nothing, so its id does not tell it from another flat prior.
            # Its name, shape and support go into the digest for that.
            site = self._program.sites[term]
            flat = (term, site.shape, site.support) if site.flat else None
            ids, power = [graph.ids[key] for key in keys], float(powers.get(term, 1.0))
            own = [self.block.inputs[name][row] for name in traced]
            inputs = [np.asarray(values, float) for values in own]
            digests.append(_digest(flat, ids, power, *inputs))
        return _digest(sorted(digests))

    def _with_ancestors(self, terms: list[str]) -> list[str]:
        """`terms` and the priors of all their ancestors, on which their normalising constant depends."""
        found = set(terms)
        pending = list(terms)
        while pending:
            parents = self._latents_of(("term", pending.pop())) - found
            found |= parents
            pending += parents
        return [name for name in self._program.terms if name in found]

    def _powers(self, row: int) -> dict[str, float]:
        given = {name: values[row] for name, values in self.block.powers.items()}
        return {site: float(power) for site, power in self._program.site_powers(given).items()}

    def _of_data(self, row: int) -> tuple[str, ...]:
        """The fields of one target's key that describe its data."""
        powers = self._powers(row)
        data, counts, in_place, layout = [], [], [], []
        discrete = 0
        for name, term in self._observed.items():
            values, weight = self._cells(name, row, powers.get(term, 1.0))
            counted = weight != 0
            own: np.ndarray | None = values[counted]
            if self._has_jacobian:
                own = _untransformed(values, counted, self._arrays_given(row))
            data.append(own)
            counts.append(weight[counted])
            if self._program.sites[name].support in ("integer", "multinomial"):
                discrete += int(counted.sum())
            in_place.append(weight.ravel())
            layout.append((name, values.shape, own is None))
        shown = _joined(each for each in data if each is not None)
        return (
            str(sum(map(len, counts))),
            _ANY if any(each is None for each in data) else _digest(np.sort(shown)),
            str(discrete),
            _digest(np.sort(_joined(counts))),
            _digest(layout),
            _digest(shown, _joined(in_place)),
        )

    def _priors(self, row: int) -> list[str]:
        return self._with_ancestors(unnormalised_priors(self._program, self._powers(row)))

    def _of_terms(self, row: int) -> tuple[str, ...]:
        """The fields of one target's key that describe its unnormalised priors and factors."""
        powers = self._powers(row)
        return self._very_same(self._priors(row), row, powers), self._very_same(self.opaque, row, powers)

    def _each(self, fields: Callable[[int], tuple[str, ...]], read: Iterable[Key]) -> list[tuple[str, ...]]:
        """`fields` of each target. It is computed just once if no power, and no output in `read`, varies."""
        block, graph = self.block, self._program.graph
        if block.powers or any(graph.reads(key) & block.inputs.keys() for key in read):
            return list(map(fields, range(len(block.index))))
        return [fields(0)] * len(block.index)

    def without_extra_weights(self) -> list[EvidenceKey]:
        """Every target's key, ignoring the block's `extra_weights`."""
        unnormalised = self._priors(0) + self.opaque
        terms = [key for key in self._program.graph.keys("term", "lower", "upper") if key[1] in unnormalised]
        pairs = zip(self._each(self._of_data, self._outputs), self._each(self._of_terms, terms), strict=True)
        return [EvidenceKey(*of_data, *of_terms) for of_data, of_terms in pairs]


def unnormalised_likelihoods(block: Block) -> list[str]:
    """The terms of the likelihood, such as factors, that are not known to be normalised."""
    return _Keys(block).opaque


def _with_extra_weights(key: EvidenceKey, extra: Mapping[str, sparse.csr_array], row: int) -> EvidenceKey:
    """`key` with the extra weights of target number `row`, which is a replicate or a fold.

    Only the weights that differ from 1 are read, since the data may have very many rows.
    """
    changes: list[object] = []
    for site, matrix in extra.items():
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        if matrix.data[own].any():
            changes += [site, matrix.indices[own].astype(np.int64).tobytes(), matrix.data[own]]
    return key._replace(weights=_digest(key.weights, *changes)) if changes else key


def keys_of(block: Block) -> np.ndarray:
    """The key of each of a block's targets."""
    plain = _Keys(block).without_extra_weights()
    extra = {site: sparse.csr_array(matrix) for site, matrix in block.extra_weights.items()}
    return np.array(["/".join(_with_extra_weights(key, extra, row)) for row, key in enumerate(plain)], object)
