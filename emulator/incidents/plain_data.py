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

OF_ANOTHER_FORMAT = "it is neither a binary pickle nor JSON"
FILE_BYTES = 256 << 20
NESTING = 100  # the limit for JSON. A pickle's nesting is never walked recursively

_SAFE_INSTRUCTIONS = [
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
# Possessive matching is faster, but works only from this version of Python on.
_POSSESSIVE = b"+" if sys.version_info >= (3, 11, 5) else b""
_RUN = re.compile(b"(?:%s)*%s" % (b"|".join(_SAFE_INSTRUCTIONS), _POSSESSIVE), re.DOTALL)
# Each piece ends in an instruction that builds a tuple. The last piece takes whatever is left.
_PIECE = re.compile(_RUN.pattern + rb"(?:[)t\x85-\x87]|.*)", re.DOTALL)
_TUPLES = b")t\x85\x86\x87"
_WINDOW = 1 << 14
_LENGTH_BYTES = {pickle.BINUNICODE[0]: 4, pickle.SHORT_BINUNICODE[0]: 1}
_LONGEST_INSTRUCTION = 11
_CUT_OFF = "it is cut off"


class UnreadableDump(Exception):
    """Raised with the reason why a file cannot be used."""


class _PlainUnpickler(pickle.Unpickler):
    persistent_load = list

    def find_class(self, module: str, name: str) -> None:
        raise UnreadableDump("it holds more than plain data")


def load(data: bytes) -> object:
    if data.startswith(pickle.PROTO):
        try:
            # Without a buffer to peek into, the unpickler reads one instruction at a time.
            return _PlainUnpickler(io.BufferedReader(io.BytesIO(_vetted(data)), 1 << 17)).load()
        except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError):
            raise UnreadableDump("it is a damaged pickle") from None
    if re.match(rb"(\xef\xbb\xbf)?\s*[{[]", data):
        return _from_json(data)
    raise UnreadableDump(OF_ANOTHER_FORMAT if data else "it is empty")


def _vetted(data: bytes) -> bytes:
    """Checks the instructions, and turns each tuple into a list so that none can be hashed."""
    parts, offset = [], 0
    while offset < len(data):
        *tuples, last = filter(None, _PIECE.findall(data, offset, offset + _WINDOW))
        last = last[: _RUN.match(last).end()]  # type: ignore[union-attr]
        parts.append(pickle.BINPERSID.join([*tuples, last]))
        start, offset = offset, offset + sum(map(len, tuples)) + len(last)
        code = data[offset] if offset < len(data) else None
        if code == pickle.STOP[0]:
            return b"".join([*parts, pickle.STOP])
        if code == pickle.FRAME[0]:  # only a hint, whose length would no longer hold
            offset += 9
        elif code in _LENGTH_BYTES:
            text = offset + 1 + _LENGTH_BYTES[code]
            end = text + int.from_bytes(data[offset + 1 : text], "little")
            parts.append(data[offset:end])
            offset = end
        elif code is not None and code in _TUPLES:
            parts += data[offset : offset + 1], pickle.BINPERSID
            offset += 1
        elif offset == start and (
            len(data) - offset >= _LONGEST_INSTRUCTION or data.endswith(pickle.STOP)
        ):
            raise UnreadableDump("it holds more than plain data")
        elif offset == start:
            break
    raise UnreadableDump(_CUT_OFF)


def _from_json(data: bytes) -> object:
    _check_nesting(data)
    try:
        return json.loads(data, parse_int=_parse_int)
    except json.JSONDecodeError as error:
        is_cut = not data.rstrip().endswith((b"}", b"]")) or error.pos >= len(error.doc.rstrip())
        raise UnreadableDump(_CUT_OFF if is_cut else f"line {error.lineno} is not JSON") from None
    except ValueError:
        raise UnreadableDump("it is not UTF-8") from None


def _parse_int(digits: str) -> int:
    if len(digits) > 20:
        raise UnreadableDump("it holds a number of more than 20 digits")
    return int(digits)


_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _check_nesting(data: bytes) -> None:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(_BRACES_TO_BRACKETS, _NOT_BRACKETS)
    depth = 0
    for bracket in brackets:
        depth += 1 if bracket == ord("[") else -1
        if depth > NESTING:
            raise UnreadableDump(f"it is nested more than {NESTING} deep")
