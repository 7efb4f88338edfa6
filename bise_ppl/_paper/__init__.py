"""The paper's estimators and κ on known densities. Reweighting a run uses none of this."""
