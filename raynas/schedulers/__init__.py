"""Stopping and changing trials as they run."""
