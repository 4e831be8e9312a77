"""Search by gradient. Start at `strategy.py`."""
