"""A run's trained networks: saving them, loading them again, and timing the front."""
