"""A target's evidence: that of the run on which its sample leans, times the sample's ratio to that run."""

import numpy as np

from bise_ppl._runs.evidence import Evidence, improper_note, log_evidence
from bise_ppl._sample import WeightedSample


def of_sample(sample: WeightedSample, seed: int) -> Evidence:
    """The log evidence of a sample's one target. Its faults are those of the bridge alone."""
    pooled, run = sample.problem.pooled, sample.leading_run
    own = log_evidence(pooled.runs[run], seed=seed, memory=pooled.memory)
    ratio = sample.log_evidence - pooled.log_constant(run)
    value, mcse = own.value + ratio.value[0], np.hypot(own.mcse, sample.weights.error(ratio.error_terms)[0])
    return Evidence(float(value), float(mcse), own.faults, improper_note(sample.block.program))
