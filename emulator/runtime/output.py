"""What a rank prints."""

from __future__ import annotations

import codecs
import functools
import io
from collections.abc import Callable
from typing import Any

# Takes the stream's name and text that ends at the end of a line.
Echo = Callable[[str, str], None]

STREAMS = ("stdout", "stderr")


class LiveOutput:
    """An echo for many ranks. Of those that say the same on stderr, only the first is heard."""

    def __init__(self, echo: Echo) -> None:
        self._echo = echo
        self._speakers: dict[int, int] = {}  # by the hash of what they said, numbers aside
        self.is_abridged = False

    def __call__(self, name: str, text: str, speaker: int = 0) -> None:
        if name == "stdout":
            self._echo(name, text)
            return
        # A process's whole turn comes at once, and may begin with all that another has said.
        lines, said, repeated = text.splitlines(keepends=True), 0, 0
        for count, line in enumerate(lines, start=1):
            said = hash((said, line.encode(errors="replace").translate(None, b"0123456789")))
            if self._speakers.get(said, speaker) != speaker:
                repeated, self.is_abridged = count, True
        self._speakers.setdefault(said, speaker)
        if repeated < len(lines):
            self._echo(name, "".join(lines[repeated:]))


class Output:
    """It holds nothing until the rank prints, which most ranks of a large world never do."""

    __slots__ = ("_decoders", "_streams", "_text", "_unechoed", "echo", "muted")

    def __init__(self, echo: Echo | None) -> None:
        self.echo = (
            functools.partial(echo, speaker=id(self)) if isinstance(echo, LiveOutput) else echo
        )
        self.muted = False
        self._text: dict[str, list[str]] = {}
        self._unechoed: dict[str, str] = {}
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._streams: dict[str, io.TextIOWrapper] = {}

    def add(self, name: str, data: bytes) -> None:
        if not self.muted:
            if name not in self._decoders:
                self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
            self.write(name, self._decoders[name].decode(data))

    def write(self, name: str, text: str) -> None:
        if self.muted or not text:
            return
        self._text.setdefault(name, []).append(text)
        if self.echo is not None:
            # Whole lines only, so that ranks do not cut into each other's.
            text = self._unechoed.pop(name, "") + text
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            if end < len(text):
                self._unechoed[name] = text[end:]
            if end:
                self.echo(name, text[:end])

    def mute(self, last_words: str = "") -> None:
        self.write("stderr", last_words)
        self.muted = True
        for name in STREAMS if self._unechoed else ():
            if (rest := self._unechoed.pop(name, "")) and self.echo is not None:
                self.echo(name, rest)

    def text(self, name: str) -> str:
        if len(parts := self._text.get(name, [""])) > 1:
            parts[:] = ["".join(parts)]  # or a large world would hold it twice
        return parts[0]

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
