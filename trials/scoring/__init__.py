"""Scoring many networks of one super-net, so that what they share is computed once."""
