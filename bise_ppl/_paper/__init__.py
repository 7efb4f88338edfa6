"""The paper's estimators and κ on known densities. The posterior path uses none of this."""
