"""Once-for-All: its space, and its authors' checkpoints."""
