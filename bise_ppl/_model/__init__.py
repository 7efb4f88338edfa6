"""A NumPyro model at its settings as a graph of terms, with its sites, their supports and its space."""
