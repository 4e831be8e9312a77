"""Shared weights: the ways to train them, and finding ones that are trained already."""
