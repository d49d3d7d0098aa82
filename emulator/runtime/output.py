"""Capturing what a rank prints, and echoing it live."""

from __future__ import annotations

import codecs
import functools
import io
from collections.abc import Callable
from typing import Any

# Called with a stream's name, and with text that ends at the end of a line.
Echo = Callable[[str, str], None]

STREAMS = ("stdout", "stderr")


class LiveOutput:
    """An echo for a terminal, where the diagnosis must stay in sight."""

    def __init__(self, echo: Echo, hides_repeats: bool = True) -> None:
        """With `hides_repeats`, text that several ranks write to stderr is shown only once."""
        self._echo, self._hides_repeats = echo, hides_repeats
        self._first_writers: dict[int, int] = {}  # by the hash of the text without its digits
        self.is_abridged = False
        self.logged_lines = 0

    def log(self, text: str) -> None:
        """Shows only the first line that backends log. The diagnosis sums up the rest."""
        lines = text.splitlines(keepends=True)
        if not self.logged_lines:
            self._echo("stderr", lines[0])
        self.logged_lines += len(lines)

    def __call__(self, name: str, text: str, writer: int = 0) -> None:
        if name == "stdout" or not self._hides_repeats:
            self._echo(name, text)
            return
        # A whole turn's output arrives at once, and only its start may repeat another rank's.
        lines, digest, repeated = text.splitlines(keepends=True), 0, 0
        for count, line in enumerate(lines, start=1):
            digest = hash((digest, line.encode(errors="replace").translate(None, b"0123456789")))
            if self._first_writers.get(digest, writer) != writer:
                repeated, self.is_abridged = count, True
        self._first_writers.setdefault(digest, writer)
        if repeated < len(lines):
            self._echo(name, "".join(lines[repeated:]))


def echo_log(echo: Echo | None, text: str) -> None:
    if isinstance(echo, LiveOutput):
        echo.log(text)
    elif echo is not None:
        echo("stderr", text)


class Output:
    """One rank's output. It allocates nothing until the rank prints, as most ranks never do."""

    __slots__ = ("_decoders", "_live", "_streams", "_text", "_unechoed", "echo", "muted")

    def __init__(self, echo: Echo | None) -> None:
        self._live = echo if isinstance(echo, LiveOutput) else None
        self.echo = functools.partial(self._live, writer=id(self)) if self._live else echo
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
            # Echo only whole lines, so that different ranks' lines do not mix.
            text = self._unechoed.pop(name, "") + text
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            if end < len(text):
                self._unechoed[name] = text[end:]
            if end:
                self.echo(name, text[:end])

    def log(self, text: str) -> None:
        """Adds a line or more of a backend's log to stderr."""
        if not self.muted:
            self._text.setdefault("stderr", []).append(f"{text}\n")
            self._pass_on_log(f"{text}\n")

    def _pass_on_log(self, text: str) -> None:
        echo_log(self._live or self.echo, text)

    def mute(self) -> None:
        self.muted = True
        for name in STREAMS if self._unechoed else ():
            if (rest := self._unechoed.pop(name, "")) and self.echo is not None:
                self.echo(name, rest)

    def text(self, name: str) -> str:
        if len(parts := self._text.get(name, [""])) > 1:
            parts[:] = ["".join(parts)]  # or the text would be held twice
        return parts[0]

    def stream(self, name: str) -> io.TextIOWrapper:
        """Returns a file object that writes to this output."""
        if name not in self._streams:
            self._streams[name] = unbuffered_text(_OutputSink(self, name))
        return self._streams[name]


def unbuffered_text(binary: Any) -> io.TextIOWrapper:
    """Returns a text stream as under `python -u`, which torchrun uses."""
    return io.TextIOWrapper(binary, "utf-8", "backslashreplace", write_through=True)


class _OutputSink(io.RawIOBase):
    def __init__(self, output: Output, name: str) -> None:
        self._output = output
        self.name = name

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._output.add(self.name, bytes(data))
        return len(data)
