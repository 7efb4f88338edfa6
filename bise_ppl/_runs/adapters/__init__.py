"""Where draws come from. Each source becomes a `Recording`, which `intake` checks against its model."""
