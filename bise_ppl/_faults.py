"""The ways in which a target can fail the verdict."""

from collections.abc import Iterable, Mapping
from enum import Enum

_FRESH = "Leave out transport=False, so that fresh draws are made there"


class Fault(Enum):
    """A way in which a target can fail. The members are in order, from the most basic.

    Each has a `message` and a `remedy` for the user. `mendable` says whether other draws could pass, so that
    the next route is worth trying. Its `code` is stored in results and files, and must never change.
    """

    INVALID = "the target is invalid", "Correct its settings", False
    OTHER_SITES = "the runs' draws do not fit the target's latent sites", _FRESH, True
    SUPPORT = (
        "the target's support is wider than the runs'",
        f"{_FRESH}, or add a run whose support covers it",
        True,
    )
    IMPOSSIBLE = (
        "the target is impossible at every draw",
        "Check its settings and data for NaN or values out of range",
        True,
    )
    UNDEFINED = (
        "the log density is NaN or +inf at some draws",
        "Make it finite, or -inf, at every value",
        False,
    )
    MISMATCHED = (
        "the draws are not their model's",
        "Give the model, data and settings that made them, or refit",
        False,
    )
    UNCONVERGED = "a run has not converged", "Run it longer, reparameterise it, or leave it out", False
    MISSED_REGION = (
        "the target leans towards a run's divergent transitions",
        "Refit with a higher target_accept_prob or another parameterisation, or raise max_divergences",
        True,
    )
    SPLIT = (
        "runs that share no mass each reach a part of the target",
        "Add a run that covers all the parts",
        True,
    )
    ROUNDING = (
        "float32 rounds the log density too coarsely",
        "Give factor() its terms unsummed, or use float64",
        False,
    )
    BEYOND_FLOATS = (
        "the target has mass where a value rounds onto its bound or overflows",
        "Use a prior with less mass there, or sample the site's logarithm or logit",
        False,
    )
    NEEDS_MIXTURE = "the runs reach the target only together", 'Use method="mixture"', True
    HEAVY_WEIGHTS = "the weights have a heavy tail", _FRESH, True
    FEW_DRAWS = "too few effective draws", _FRESH, True
    UNSEEN_MASS = "the probe found target mass that no draw reached", _FRESH, True
    NO_GRADIENT = (
        "transport needs a gradient, and JAX has none for the model",
        "Give its callback a derivative with jax.custom_jvp, or refit with a sampler that needs none",
        False,
    )
    SAMPLED_DISCRETE = (
        "transport cannot move a discrete site that is sampled",
        "Leave its draws out of the run, so that it is summed out, or refit with a Gibbs sampler",
        False,
    )
    DIVERGENT = (
        "transport's chains diverged even with short steps, so they miss a part of the target",
        "Check that the posterior is proper and identified, or reparameterise its funnel, ridge or cliff",
        False,
    )
    NOT_MIXED = (
        "transport's chains have not mixed",
        "Check that the posterior is proper and identified, or reparameterise the model",
        False,
    )
    UNKNOWN_SHARES = (
        "the target has separate modes whose shares are unknown",
        "Rule out all but one, as by ordering a mixture's components, or fit each by itself. "
        "If they are a funnel's neck and mouth, reparameterise the model",
        False,
    )
    SPIKE = (
        "the target has a spike too narrow for transport's chains to enter",
        "If a prior has the spike, write it as a discrete choice that is summed out, or fit the spike and "
        "the rest each by itself. If the likelihood is rugged, as for a chaotic system, allow it more noise",
        False,
    )
    FUNNEL = (
        "the target has a funnel whose neck transport's chains cannot enter",
        "Write the hierarchy in its non-centred form, or use a prior that keeps its scale away from 0",
        False,
    )
    POOR_BRIDGE = (
        "bridge sampling's proposal overlaps the posterior too little",
        "Draw more, or reparameterise the model so that its posterior is nearer a normal",
        False,
    )
    UNKNOWN_LABELLINGS = (
        "the draws missed labellings, signs or rotations whose share of the evidence is unknown",
        "Identify the model, as by ordered components or triangular loadings with a positive diagonal",
        False,
    )
    NO_EVIDENCE = (
        "the evidence of the parts cannot be put on one scale",
        "Run the sweep again, with a base= that has the parts' data",
        False,
    )
    IMPRECISE = (
        "a standard error is over the one asked for",
        "Ask for a larger mcse, or allow more draws: by transport, a larger memory=, or max_runs in explore",
        True,
    )
    HEAVY_QUANTITY = (
        "a quantity has a heavy tail, so its mean has no error bar",
        "Ask for a bounded function or a logarithm",
        False,
    )
    INFINITE_VARIANCE = (
        "a quantity grows without limit beyond the draws, so it has no variance and may have no mean",
        "Ask for its quantiles, a bounded function or a logarithm",
        False,
    )

    def __init__(self, message: str, remedy: str, mendable: bool) -> None:
        self.message, self.remedy, self.mendable = message, remedy, mendable

    @property
    def code(self) -> str:
        """The fault's name in `diagnostics["faults"]`."""
        return self.name.lower()


# The faults of one target. Each maps to its details, such as "Pareto k 0.93", or to "" if it has none.
Faults = Mapping[Fault, str]
# These faults mean that the target is valid, but lies too far from the draws for reweighting.
TOO_FAR = frozenset({Fault.NEEDS_MIXTURE, Fault.HEAVY_WEIGHTS, Fault.FEW_DRAWS, Fault.UNSEEN_MASS})


def to_codes(faults: Iterable[Fault]) -> str:
    """Faults as a result holds them: their codes, the most basic first, with commas between."""
    failed = set(faults)
    return ",".join(fault.code for fault in Fault if fault in failed)


def from_codes(codes: str) -> list[Fault]:
    """The inverse of `to_codes`."""
    return [Fault[code.upper()] for code in codes.split(",") if code]


def describe(faults: Faults) -> str:
    """The faults in words, each with its details, joined by semicolons."""
    clauses = [
        f"{fault.message} ({faults[fault]})" if faults[fault] else fault.message
        for fault in Fault
        if fault in faults
    ]
    return "; ".join(clauses)


def heavy_tail_note(site: str) -> str:
    """The note for a site with a heavy tail. It is not a fault, as the other sites can still be trusted."""
    return f"{site!r} has a heavy tail: quote its quantiles, not its mean"
