"""Bayesian optimisation: a Gaussian process for each metric, and expected hypervolume gain."""
