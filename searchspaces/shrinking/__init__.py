"""`shrink`: from a trained model to a space of its narrower and shallower versions."""
