"""Reading pickles and JSON that anyone may have written, as lists, dicts, text and numbers.

A pickle's instructions are vetted before `pickle` sees them. Refusing imports alone would not do:
a few bytes can claim gigabytes, or have a tuple hashed that is nested too deep for the C stack.
"""

from __future__ import annotations

import io
import json
import pickle
import re

FILE_BYTES = 256 << 20
NESTING = 100  # of JSON. What a pickle nests is never walked

_HARMLESS = [
    rb"h.(?:h.(?:h.h.h.h.h.|h.|)|J....|K.|M..|\x8a\x08........|)",  # gets, unrolled for speed
    rb"r..[\x00-\x7f]\x00",  # the memo is an array, as long as the highest index put
    rb"[](}euasN\x88\x89\x94]+",  # lists, dicts, marks and constants
    rb"[Kq].",
    rb"M..",
    rb"[Jj]....",
    rb"G.{8}",
    *(rb"\x8a\x%02x.{%d}" % (size, size) for size in reversed(range(10))),
    rb"\x80[\x02-\x05]",
]
_RUN = re.compile(b"(?:%s){0,4096}" % b"|".join(_HARMLESS), re.DOTALL)
_LENGTH_BYTES = {pickle.BINUNICODE[0]: 4, pickle.SHORT_BINUNICODE[0]: 1}
_TUPLES = pickle.EMPTY_TUPLE + pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_LONGEST_INSTRUCTION = 11
_CUT_OFF = "it is cut off"


class Unreadable(Exception):
    """Why a file is of no use."""


class _Unpickler(pickle.Unpickler):
    persistent_load = list

    def find_class(self, module: str, name: str) -> None:
        raise Unreadable("it holds more than plain data")


def load(data: bytes) -> object:
    if data.startswith(pickle.PROTO):
        try:
            # A stream that it cannot peek into is read an instruction at a time.
            return _Unpickler(io.BufferedReader(io.BytesIO(_vetted(data)), 1 << 17)).load()
        except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError):
            raise Unreadable("it is a damaged pickle") from None
    if re.match(rb"(\xef\xbb\xbf)?\s*[{[]", data):
        return _from_json(data)
    raise Unreadable("it is neither a binary pickle nor JSON" if data else "it is empty")


def _vetted(data: bytes) -> bytes:
    """The same instructions, but that each tuple is made a list, which nothing can hash."""
    parts: list[bytes] = []
    copied = at = 0
    while True:
        began, at = at, _RUN.match(data, at).end()  # type: ignore[union-attr]
        if at >= len(data):
            raise Unreadable(_CUT_OFF)
        code = data[at]
        if code in _TUPLES:
            parts += data[copied : at + 1], pickle.BINPERSID
            at = copied = at + 1
        elif width := _LENGTH_BYTES.get(code):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif code == pickle.FRAME[0]:  # only a hint, whose length would no longer hold
            parts.append(data[copied:at])
            at = copied = at + 9
        elif code == pickle.STOP[0]:
            return b"".join([*parts, data[copied : at + 1]])
        elif at == began:
            is_cut = len(data) - at < _LONGEST_INSTRUCTION and not data.endswith(pickle.STOP)
            raise Unreadable(_CUT_OFF if is_cut else "it holds more than plain data")


def _from_json(data: bytes) -> object:
    _check_nesting(data)
    try:
        return json.loads(data, parse_int=_whole)
    except json.JSONDecodeError as error:
        is_cut = not data.rstrip().endswith((b"}", b"]")) or error.pos >= len(error.doc.rstrip())
        raise Unreadable(_CUT_OFF if is_cut else f"line {error.lineno} is not JSON") from None
    except ValueError:
        raise Unreadable("it is not UTF-8") from None


def _whole(digits: str) -> int:
    if len(digits) > 20:
        raise Unreadable("it holds a number of more than 20 digits")
    return int(digits)


_ALIKE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _check_nesting(data: bytes) -> None:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(_ALIKE, _NOT_BRACKETS)
    depth = 0
    for bracket in brackets:
        depth += 1 if bracket == ord("[") else -1
        if depth > NESTING:
            raise Unreadable(f"it is nested more than {NESTING} deep")
