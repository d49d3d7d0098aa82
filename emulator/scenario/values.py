"""The types of a scenario's values, each with its parser and its JSON Schema."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic_core import core_schema

from emulator.model.faults.fault import DEFAULT_GROUP, FOREVER
from emulator.model.tensors import itemsize
from emulator.model.units import HOUR, MICROSECOND, MILLISECOND, SECOND
from emulator.scenario import limits
from emulator.scenario.base import BadValue, Scope, fold_case, shown, unknown
from emulator.scenario.document import plain

_EXACT = ("bool", "uint8", "int8", "int16", "int32", "int64")
_FLOATING = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
DTYPE_BYTES = {dtype: itemsize(dtype) for dtype in (*_EXACT, *_FLOATING)}
_DTYPE_SYNONYMS = {
    **{f"torch.{name}": name for name in DTYPE_BYTES},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "long": "int64",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}
_TIME_UNITS = {
    name: length
    for length, names in {
        1: ["ns"],
        MICROSECOND: ["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s", "microseconds"],
        MILLISECOND: ["ms", "msec", "millisecond", "milliseconds"],
        SECOND: ["", "s", "sec", "secs", "second", "seconds"],
        60 * SECOND: ["m", "min", "mins", "minute", "minutes"],
        HOUR: ["h", "hr", "hour", "hours"],
    }.items()
    for name in names
}
_SIZE_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_RATE_UNITS = {"mbps": 10**6, "gbps": 10**9, "tbps": 10**12, "gbit/s": 10**9}
_NUMBER_OR_TEXT = {"type": ["number", "string"]}
_NON_NEGATIVE = {"type": "integer", "minimum": 0}


class ParsedBy:
    """Annotates a field with the function that parses it, and with its JSON Schema."""

    def __init__(self, read: Callable[[Any, Scope], object], schema: Mapping[str, Any]) -> None:
        self._read = read
        self._schema = schema

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        def validate(value: object, info: Any) -> object:
            return self._read(value, info.context)

        return core_schema.with_info_plain_validator_function(validate)

    def __get_pydantic_json_schema__(self, *_: object) -> dict[str, Any]:
        return dict(self._schema)


def number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def integer(value: object, least: float = 0, most: float = 2**63 - 1) -> int:
    read = number(value)
    if read is None or not read.is_integer():
        raise BadValue(f"expected a whole number, not {shown(value)}")
    exact = value if isinstance(value, int) else int(read)
    if exact < least:
        raise BadValue(f"must be at least {least}, not {exact}")
    if exact > most:
        raise BadValue(f"{exact:,} is past the limit of {most:,}")
    return exact


def integers(least: int, most: int = 2**63 - 1) -> ParsedBy:
    return ParsedBy(
        lambda value, _: integer(value, least, most), _NON_NEGATIVE | {"minimum": least}
    )


def versions(newest: int) -> ParsedBy:
    """Accepts the versions of a file format up to this one."""

    def read(value: object, _: Scope) -> int:
        if (version := integer(value, least=1)) > newest:
            cause = f"this dryrank reads version {newest}; version {version} needs a newer one"
            raise BadValue(cause)
        return version

    return ParsedBy(read, {"const": newest})


def _quantity(value: object, units: Mapping[str, int], example: str) -> float:
    found = re.fullmatch(r"([\d.]+(?:e[-+]?\d+)?)\s*(\D*)", str(value).strip().lower())
    amount = number(found[1]) if found and found[2] in units else None
    if found is None or amount is None:
        raise BadValue(f"expected {example}, not {shown(value)}")
    return amount * units[found[2]]


def duration(value: object, _: object = None) -> int:
    length = _quantity(value, _TIME_UNITS, "a duration such as 50ms, 60s or 10min")
    if length > limits.SECONDS * SECOND:
        raise BadValue(f"{shown(value)} is past the limit of {limits.SECONDS:,} seconds")
    return round(length)


def rate(value: object, _: object = None) -> float:
    """Returns bits per second. Letter case matters here, because GB/s is not Gb/s."""
    found = re.fullmatch(r"(.*[MGT])([Bb])/s", str(value).strip())
    written, bits = (f"{found[1]}bps", 8 if found[2] == "B" else 1) if found else (value, 1)
    return bits * _quantity(written, _RATE_UNITS, "a rate such as 400Gbps or 50GB/s")


def _positive_duration(value: object, _: Scope) -> int:
    if (length := duration(value)) == 0:
        raise BadValue("must be longer than 0")
    return length


def _timeout(value: object, _: Scope) -> int:
    if (length := duration(value)) < MILLISECOND:
        raise BadValue("must be at least 1ms: torch counts timeouts in milliseconds")
    return length


def _duration_or_forever(value: object, scope: Scope) -> float:
    is_forever = fold_case(value) in ("forever", "ever", "for ever")
    return FOREVER if is_forever else _positive_duration(value, scope)


def _size(value: object, _: Scope) -> int:
    size = _quantity(value, _SIZE_UNITS, "a size such as 4096, 64KiB or 256MiB")
    check_tensor_bytes(size)
    return integer(size)


def memory_size(value: object, _: object = None) -> int:
    size = _quantity(value, _SIZE_UNITS, "a size such as 16GiB or 512MiB")
    if not 1024 <= size <= 2**50:
        raise BadValue(f"expected a size from 1KiB to 1024TiB, such as 16GiB, not {shown(value)}")
    return int(size)


def check_tensor_bytes(size: float, *keys: str) -> None:
    if size > limits.TENSOR_BYTES:
        raise BadValue(f"a tensor past the limit of {limits.TENSOR_BYTES >> 30} GiB", *keys)


def fraction(value: object, _: object = None) -> float:
    is_percent = isinstance(value, str) and value.endswith("%")
    read = number(str(value)[:-1] if is_percent else value)
    if read is None or not 0 < read <= (100 if is_percent else 1):
        raise BadValue(f"expected a number above 0 and at most 1, not {shown(value)}")
    return read / 100 if is_percent else read


def _tolerance(value: object, _: Scope) -> float:
    read = number(value)
    if read is None or not 0 <= read < math.inf:
        raise BadValue(f"expected a number from 0, not {shown(value)}")
    return read


def text(value: object, _: object = None) -> str:
    if not isinstance(value, str | int | float):
        raise BadValue(f"expected text, not {shown(value)}")
    if "\0" in str(value):
        raise BadValue("text cannot hold a null character")
    return str(value)


def _regex(value: object, _: Scope) -> re.Pattern[str]:
    try:
        return re.compile(text(value), re.MULTILINE)
    except (re.error, RecursionError, OverflowError) as error:
        raise BadValue(f"not a valid regular expression: {error}") from None


def choose(noun: str, value: object, names: Collection[str], **synonyms: str) -> str:
    known = {fold_case(name): name for name in names} | synonyms
    if fold_case(value) not in known:
        raise BadValue(unknown(noun, value, names))
    return known[fold_case(value)]


def one_of(noun: str, names: Collection[str], **synonyms: str) -> ParsedBy:
    schema = {"enum": [*names, *synonyms], "$comment": noun.replace(" ", "_")}
    return ParsedBy(lambda value, _: choose(noun, value, names, **synonyms), schema)


def declared_name(noun: str, value: object, names: Collection[str]) -> str:
    """Matches a name that the user declared, in any letter case unless that is ambiguous."""
    if (name := text(value)) in names:
        return name
    matches = [known for known in names if fold_case(known) == fold_case(name)]
    if len(matches) != 1:
        raise BadValue(unknown(noun, name, names))
    return matches[0]


def group_name(value: object, scope: Scope) -> str:
    return declared_name("group", value, [DEFAULT_GROUP, *scope.mesh.sizes, *scope.groups])


def new_group_name(value: object, scope: Scope) -> str:
    if fold_case(value) == DEFAULT_GROUP:
        raise BadValue("this is the name of the default group")
    if fold_case(value) in map(fold_case, scope.mesh.sizes):
        raise BadValue("this is the name of a dimension of the mesh")
    return text(value)


def _shape(value: object, _: Scope) -> tuple[int, ...]:
    sizes = value if isinstance(value, list) else [value]
    if len(sizes) > limits.DIMENSIONS:
        raise BadValue(f"more than the limit of {limits.DIMENSIONS} dimensions")
    if any(number(size) is None for size in sizes):
        raise BadValue(f"expected a shape such as [20, 10], not {shown(value)}")
    shape = tuple(map(integer, sizes))
    check_tensor_bytes(math.prod(filter(None, shape)))
    return shape


NonNegativeInt = Annotated[int, integers(0)]
PositiveInt = Annotated[int, integers(1)]
Duration = Annotated[int, ParsedBy(duration, _NUMBER_OR_TEXT)]
PositiveDuration = Annotated[int, ParsedBy(_positive_duration, _NUMBER_OR_TEXT)]
Timeout = Annotated[int, ParsedBy(_timeout, _NUMBER_OR_TEXT)]
DurationOrForever = Annotated[float, ParsedBy(_duration_or_forever, _NUMBER_OR_TEXT)]
Size = Annotated[int, ParsedBy(_size, _NUMBER_OR_TEXT)]
MemorySize = Annotated[int, ParsedBy(memory_size, _NUMBER_OR_TEXT)]
Rate = Annotated[float, ParsedBy(rate, {"type": "string"})]
Fraction = Annotated[float, ParsedBy(fraction, _NUMBER_OR_TEXT)]
Tolerance = Annotated[float, ParsedBy(_tolerance, {"type": "number", "minimum": 0})]
Text = Annotated[str, ParsedBy(text, _NUMBER_OR_TEXT)]
Regex = Annotated[re.Pattern[str], ParsedBy(_regex, {"type": "string", "format": "regex"})]
AnyData = Annotated[Any, ParsedBy(lambda value, _: plain(value), {})]
GroupName = Annotated[str, ParsedBy(group_name, {"type": "string"})]
NewGroupName = Annotated[str, ParsedBy(new_group_name, {"type": "string"})]
Shape = Annotated[
    tuple[int, ...], ParsedBy(_shape, {"type": ["array", "integer"], "items": _NON_NEGATIVE})
]
Dtype = Annotated[str, one_of("dtype", DTYPE_BYTES, **_DTYPE_SYNONYMS)]
