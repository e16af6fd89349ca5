"""One module per library. Each function takes a workload and returns its `Epochs`.

A contender runs in a process of its own, so a module here imports its library at the top.
"""

from collections.abc import Callable, Iterable
from typing import Any

# Given an epoch's number, its batches, in a fresh random order.
Epochs = Callable[[int], Iterable[Any]]
