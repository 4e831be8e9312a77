"""Keeping trials that share a process from affecting each other.

`trainables/isolated.py` puts these parts together.
"""

from raynas.isolation.configs import copied
from raynas.isolation.directory import remove_abandoned_mirrors
from raynas.tracking.collectors import is_collector

__all__ = ["copied", "is_collector", "remove_abandoned_mirrors"]
