"""Keeping trials that share a process from affecting each other.

`trainables/isolated.py` puts these parts together.
"""

from raynas.isolation.configs import copied
from raynas.isolation.directory import remove_abandoned_mirrors

__all__ = ["copied", "remove_abandoned_mirrors"]
