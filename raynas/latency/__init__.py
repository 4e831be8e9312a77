"""Latency as a cost: predicted from a table of stages, and measured for the front."""
