"""Reading pickles and JSON that anyone may have written, as lists, dicts, text and numbers.

A pickle's instructions are vetted before `pickle` sees them. Refusing imports alone would not do:
a few bytes can claim gigabytes, or have a tuple hashed that is nested too deep for the C stack.
"""

from __future__ import annotations

import io
import json
import pickle
import re
import sys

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
    b"X(?:%s)" % b"|".join(rb"\x%02x\0\0\0.{%d}" % (size, size) for size in range(128)),
    rb"\x8c(?:%s)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(128)),
]
_POSSESSIVELY = b"+" * (sys.version_info >= (3, 11, 5))  # which is faster, and works from then on
_RUN = re.compile(b"(?:%s)*%s" % (b"|".join(_HARMLESS), _POSSESSIVELY), re.DOTALL)
# Each piece ends in an instruction that makes a tuple, but for the last, which takes what is left.
_PIECE = re.compile(_RUN.pattern + rb"(?:[)t\x85-\x87]|.*)", re.DOTALL)
_TUPLES = b")t\x85\x86\x87"
_WINDOW = 1 << 14
_LENGTH_BYTES = {pickle.BINUNICODE[0]: 4, pickle.SHORT_BINUNICODE[0]: 1}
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
    parts, at = [], 0
    while at < len(data):
        *tuples, last = filter(None, _PIECE.findall(data, at, at + _WINDOW))
        last = last[: _RUN.match(last).end()]  # type: ignore[union-attr]
        parts.append(pickle.BINPERSID.join([*tuples, last]))
        began, at = at, at + sum(map(len, tuples)) + len(last)
        code = data[at] if at < len(data) else None
        if code == pickle.STOP[0]:
            return b"".join([*parts, pickle.STOP])
        if code == pickle.FRAME[0]:  # only a hint, whose length would no longer hold
            at += 9
        elif code in _LENGTH_BYTES:
            text = at + 1 + _LENGTH_BYTES[code]
            end = text + int.from_bytes(data[at + 1 : text], "little")
            parts.append(data[at:end])
            at = end
        elif code is not None and code in _TUPLES:
            parts += data[at : at + 1], pickle.BINPERSID
            at += 1
        elif at == began and (len(data) - at >= _LONGEST_INSTRUCTION or data.endswith(pickle.STOP)):
            raise Unreadable("it holds more than plain data")
        elif at == began:
            break
    raise Unreadable(_CUT_OFF)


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
