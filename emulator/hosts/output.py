"""What a rank prints."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable
from typing import Any

# Takes the stream's name and text that ends at the end of a line.
Echo = Callable[[str, str], None]

STREAMS = ("stdout", "stderr")


class Output:
    def __init__(self, echo: Echo | None) -> None:
        self.echo = echo
        self.muted = False
        self._text: dict[str, list[str]] = {name: [] for name in STREAMS}
        self._unechoed = dict.fromkeys(STREAMS, "")
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS
        }
        self._streams: dict[str, io.TextIOWrapper] = {}

    def add(self, name: str, data: bytes) -> None:
        if self.muted:
            return
        text = self._decoders[name].decode(data)
        self._text[name].append(text)
        if self.echo is not None:
            # Whole lines only, so that ranks do not cut into each other's.
            text = self._unechoed[name] + text
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            self._unechoed[name] = text[end:]
            if end:
                self.echo(name, text[:end])

    def mute(self, last_words: str = "") -> None:
        self.add("stderr", last_words.encode())
        self.muted = True
        for name, rest in self._unechoed.items():
            if rest and self.echo is not None:
                self.echo(name, rest)
        self._unechoed = dict.fromkeys(STREAMS, "")

    def text(self, name: str) -> str:
        return "".join(self._text[name])

    def stream(self, name: str) -> io.TextIOWrapper:
        """A file object that writes here."""
        if name not in self._streams:
            self._streams[name] = unbuffered_text(_Sink(self, name))
        return self._streams[name]


def unbuffered_text(binary: Any) -> io.TextIOWrapper:
    """As under `python -u`, which torchrun uses."""
    return io.TextIOWrapper(binary, "utf-8", "backslashreplace", write_through=True)


class _Sink(io.RawIOBase):
    def __init__(self, output: Output, name: str) -> None:
        self._output = output
        self.name = name

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._output.add(self.name, bytes(data))
        return len(data)
