"""What is asked for: changes to the runs' model, and sets of them."""
