"""Whether a run can be trusted: rule 4 of the verdict."""
