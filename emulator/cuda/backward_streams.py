"""Autograd runs each node on the stream of its forward operator, and orders those streams."""

from __future__ import annotations

import bisect

import torch

from emulator.cuda.streams import Stream

Streams = dict[int, Stream]  # the current ones by GPU, apart from default streams

_MOST_SWITCHES = 20_000
_ACCUMULATES = 2**64 - 1  # the number of every node that adds to a leaf's gradient
_next_node_number = torch._C._autograd._get_sequence_nr


class StreamHistory:
    """One thread's current streams, by the numbers of the autograd nodes made under them."""

    def __init__(self) -> None:
        self._firsts: list[int] = [0]
        self._streams: list[Streams] = [{}]

    def note(self, streams: Streams) -> None:
        if self._firsts[-1] == (first := _next_node_number()):
            del self._firsts[-1], self._streams[-1]
        if not self._streams or self._streams[-1] != streams:
            self._firsts.append(first)
            self._streams.append(streams)
        if len(self._firsts) > _MOST_SWITCHES:
            del self._firsts[: _MOST_SWITCHES // 2], self._streams[: _MOST_SWITCHES // 2]

    def has_only(self, streams: Streams) -> bool:
        return self._streams == [streams]

    def at(self, node: int) -> Streams:
        return self._streams[max(bisect.bisect(self._firsts, node) - 1, 0)]


class BackwardStreams:
    """The streams of one backward pass."""

    def __init__(self, history: StreamHistory, callers: Streams) -> None:
        self._history, self.callers = history, callers
        self._task = torch._C._current_graph_task_id()  # of the pass round this one, if any
        self._node: int | None = None

    def next_streams(self) -> Streams | None:
        """Returns the running node's streams, if it is another node than at the last call."""
        if torch._C._current_graph_task_id() == self._task:
            return None
        node = torch._C._current_autograd_node()
        number = None if node is None else node._sequence_nr()
        if number in (self._node, _ACCUMULATES):
            return None
        self._node = number
        return self.callers if number is None else self._history.at(number)
