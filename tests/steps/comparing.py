import re

import dryrank

# A traceback goes through torch's own lines, and torch has its own warnings and error classes.
_TORCHS = re.compile(r"\s*Traceback \(most recent call last\):.*", re.DOTALL)
_WARNING = re.compile(r".*Warning: .*\n.*\n|torch\.distributed\.(?=Dist\w+Error: )")


def comparable(value):
    """A result's JSON, without what only a run through torch could have."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        own = ("digest", "start_time", "traceback", "peak_gpu_bytes")
        return {key: comparable(it) for key, it in value.items() if key not in own}
    return _TORCHS.sub("", _WARNING.sub("", value)) if isinstance(value, str) else value


def both_ways(scenario):
    """None if it cannot run on shapes."""
    on_shapes = dryrank.run(scenario | {"data": False})
    if any("needs real tensors" in notice for notice in on_shapes.notices):
        return None
    # The whole report is cut to fit a screen, so torch's longer tracebacks change what it shows.
    # Steps on shapes allocate nothing, and so have no profile.
    results = on_shapes, dryrank.run(scenario)
    return tuple(comparable(it.to_dict() | {"text": None, "profile": None}) for it in results)
