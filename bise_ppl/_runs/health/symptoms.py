"""What can be wrong with a run, as codes, and the words for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from bise_ppl._faults import Fault, Faults


class Symptom(Enum):
    """One thing that the examination of a run can find.

    `fault` is the rule that it fails, or None if it is only worth a note. `words` completes the sentence
    "Run 0 ...", with the particulars in place of the braces.
    """

    STUCK_CHAIN = Fault.UNCONVERGED, "has a stuck chain"
    HIGH_RHAT = Fault.UNCONVERGED, "has an R-hat of {}"
    INTERLEAVED = Fault.UNCONVERGED, "seems to interleave {} chains, which must be given apart"
    MANY_DIVERGENCES = Fault.UNCONVERGED, "has {}"
    WARM_UP = Fault.UNCONVERGED, "starts far from its later draws, so it holds warm-up that must be dropped"

    OTHER_SHAPES = Fault.MISMATCHED, "ended at a state whose shapes its model and settings no longer give"
    OTHER_ENERGY = Fault.MISMATCHED, "ended at an energy that its model and settings no longer give"
    STALE_BOUNDS = (
        Fault.MISMATCHED,
        "has draws that are not where its sampler was: where a bound depends on another site, NumPyro "
        "may need a deterministic site in the model to compute it afresh",
    )
    OUTSIDE_SUPPORT = Fault.MISMATCHED, "has draws outside its model's support"
    OTHER_SCORE = Fault.MISMATCHED, "has draws that do not follow its model at the stated settings"

    MILD_RHAT = None, "has an R-hat of {}"
    FEW_DIVERGENCES = None, "has {}"
    DIVERGENCES_UNRECORDED = None, "does not record divergences, so none were counted"
    RESAMPLED = None, "holds only {}, as after resampling, and its errors allow for that"
    DRIFTING_ANGLE = None, "has {}, which drifts by whole turns and so has no posterior"
    UNCHECKED = None, "was not checked against its model"
    UNCHECKABLE = None, "could not be checked against its model, which has no {}"
    CROWDED_BOUND = None, "could not be checked against its model at {}, which crowds its bound"

    def __init__(self, fault: Fault | None, words: str) -> None:
        self.fault, self.words = fault, words


# Each symptom maps to the detail that fills the braces in its words, such as "1.071", or to "".
Symptoms = Mapping[Symptom, str]

_PLURAL_VERBS = {"has": "have", "does": "do", "holds": "hold", "was": "were"}


@dataclass(frozen=True)
class Health:
    """All that the examination of a run found."""

    symptoms: Symptoms = field(default_factory=dict)

    @property
    def unconverged(self) -> bool:
        """Whether the chains have not converged."""
        return any(symptom.fault is Fault.UNCONVERGED for symptom in self.symptoms)

    @property
    def mismatched(self) -> bool:
        """Whether the draws are not those of the run's model."""
        return any(symptom.fault is Fault.MISMATCHED for symptom in self.symptoms)

    @property
    def sound(self) -> bool:
        """Whether the run fails no rule."""
        return not self.unconverged and not self.mismatched

    def clauses(self, fault: Fault | None) -> list[str]:
        """The words for each symptom of this `fault`. None selects the symptoms that are only notes."""
        return [
            symptom.words.format(particulars)
            for symptom, particulars in self.symptoms.items()
            if symptom.fault is fault
        ]

    def faults(self, subject: str) -> Faults:
        """The rules that the run fails, in sentences that start with `subject`, such as "run 0"."""
        found = {fault: self.clauses(fault) for fault in (Fault.UNCONVERGED, Fault.MISMATCHED)}
        return {fault: f"{subject} {' and '.join(clauses)}" for fault, clauses in found.items() if clauses}


def _sentence(numbers: Sequence[int], clause: str) -> str:
    if len(numbers) == 1:
        return f"run {numbers[0]} {clause}"
    verb, rest = clause.split(" ", 1)
    names = f"{', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"
    return f"runs {names} {_PLURAL_VERBS.get(verb, verb)} {rest}"


def notes_on(healths: Mapping[int, Health]) -> Iterator[tuple[list[int], str]]:
    """Pairs of run numbers and a sentence about those runs, for each symptom that is only a note.

    `healths` is keyed by run number. Runs with the same note share one sentence.
    """
    holders: dict[str, list[int]] = {}
    for number, health in healths.items():
        for clause in health.clauses(None):
            holders.setdefault(clause, []).append(number)
    for clause, numbers in holders.items():
        yield numbers, _sentence(numbers, clause)
