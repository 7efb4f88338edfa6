"""Labels for arrays, and a result as ArviZ takes it."""
