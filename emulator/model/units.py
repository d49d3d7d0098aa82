"""Virtual time is a whole number of nanoseconds, so that it adds up exactly."""

MICROSECOND = 1_000
MILLISECOND = 1_000_000
SECOND = 1_000_000_000
HOUR = 3600 * SECOND


def from_seconds(seconds: float) -> int:
    return round(seconds * SECOND)


def to_seconds(time: int) -> float:
    return time / SECOND
