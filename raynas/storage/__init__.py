"""The run directory: its journal, what that adds up to, and checkpoints."""
