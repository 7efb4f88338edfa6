"""One request: its budget, the ladder of routes, and the findings."""
