"""What a program calls the tensors of a call."""

from __future__ import annotations

from typing import NamedTuple


class TensorKeys(NamedTuple):
    """The keys under which its dicts hold them. It is sent just before the call is posted."""

    keys: tuple[str, ...]
    are_of_outputs: bool
