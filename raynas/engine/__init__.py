"""The search loop without its workers: what to evaluate next, and recording each result."""
