"""Pickling what a rank returns, so that the caller gets what a plain call would have given."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from emulator.comm.protocol import Notice

_GROUP_FIELDS = ("process_group", "reducer", "logger")


class _ReturnValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and _is_pickled_by_value(value):
            return _find_class, (id(value), value.__qualname__, cloudpickle.dumps(value))
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            rebuild, args = value.__reduce_ex__(self.proto)  # torch's own pickle omits the gradient
            return _with_gradient, (rebuild, args, value.grad)
        if torch and isinstance(value, torch.distributed.ProcessGroup):
            return type(None), ()  # the group ends with the rank, but its holder can be returned
        if torch and isinstance(value, torch.nn.parallel.DistributedDataParallel):
            # DDP's own unpickling needs a process group, which the caller does not have.
            state = {name: item for name, item in vars(value).items() if name not in _GROUP_FIELDS}
            return object.__new__, (type(value),), state, None, None, _set_attributes
        return super().reducer_override(value)


def _is_pickled_by_value(cls: type) -> bool:
    return cls.__module__ == "__main__" or "<locals>" in cls.__qualname__


def _find_class(address: int, name: str, copy: bytes) -> object:
    """Returns the caller's own class, which a fork has at the same address, or else a copy.

    Instances of a copy would not compare equal to the caller's.
    """
    pending, seen = [object], set()
    while pending:
        if id(cls := pending.pop()) == address and cls.__qualname__ == name:
            return cls
        if id(cls) not in seen:
            seen.add(id(cls))
            pending += type.__subclasses__(cls)
    return pickle.loads(copy)


def _with_gradient(rebuild: Callable[..., Any], args: tuple[Any, ...], gradient: object) -> Any:
    tensor = rebuild(*args)
    tensor.grad = gradient
    return tensor


def _set_attributes(instance: object, state: dict[str, Any]) -> None:
    vars(instance).update(state)


def pack(value: object) -> tuple[bytes | None, Notice | None]:
    """Returns the pickle, or a notice of why there is none."""
    if value is None:
        return None, None
    try:
        _ReturnValuePickler(buffer := io.BytesIO()).dump(value)
    except Exception as error:
        return None, Notice(f"A rank's return value could not be pickled, and is None: {error}")
    return buffer.getvalue(), None


def unpack(packed: bytes | None) -> tuple[object, Notice | None]:
    try:
        return packed and pickle.loads(packed), None
    except Exception as error:
        return None, Notice(f"A rank's return value could not be unpickled, and is None: {error}")
