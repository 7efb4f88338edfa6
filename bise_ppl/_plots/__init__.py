"""Results as Matplotlib figures. Nothing here runs a model, or changes Matplotlib's settings."""
