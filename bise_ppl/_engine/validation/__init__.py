"""Cross-validation: all folds at once from the draws of the whole, then the ladder for those that fail."""
