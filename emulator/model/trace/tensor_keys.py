"""The program's own names for the tensors of a call."""

from __future__ import annotations

from typing import NamedTuple


class TensorKeys(NamedTuple):
    """The keys under which the program's dicts hold the tensors. Sent just before the call."""

    keys: tuple[str, ...]
    are_of_outputs: bool
