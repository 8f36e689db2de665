"""Convergence studies and distances between posteriors, as the model or the data change."""
