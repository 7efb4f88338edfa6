"""Results as text and as tables. Nothing here runs a model."""
