"""Faults as they are written, and how each becomes a `Fault`."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from emulator.model.faults.fault import Fault, FaultKind
from emulator.scenario import fault_options as options
from emulator.scenario.base import Mistake, Model, Scope
from emulator.scenario.document import one_line
from emulator.scenario.fault_aims import Triggered, for_a_script

_CARRIED_OVER = {"peers", "by", "lasts", "down", "up", "one_way", "silent", "error", "message"}
_CARRIED_OVER |= {"shape", "dtype", "element", "bit", "attempt"}


def _absent(alias: str | None = None) -> Any:
    return Field(None, alias=alias)


class FaultEntry(Model):
    noun: ClassVar[str] = "fault"

    crash: Triggered = _absent()
    """The rank is killed, with no clean-up."""
    raise_: options.Raise = _absent("raise")
    """The call raises an exception."""
    stall: options.Stall = _absent()
    """The rank stays alive and does nothing."""
    slow: options.Slow = _absent()
    """The rank takes longer, once or from then on."""
    late_start: options.LateStart = _absent()
    """The rank's program starts late."""
    node_loss: options.NodeLoss = _absent()
    """All the ranks of a node die at once."""
    skip: options.OnCall = _absent()
    """The call does nothing."""
    repeat: options.OnCall = _absent()
    """The call is made twice."""
    swap: options.OnCall = _absent()
    """The call is made after the rank's next one."""
    wrong_shape: options.WrongShape = _absent()
    wrong_dtype: options.WrongDtype = _absent()
    bit_flip: options.BitFlip = _absent()
    nan: options.OnData = _absent()
    partition: options.OnLinks = _absent()
    """Nothing gets through between two sets of ranks."""
    flap: options.Flap = _absent()
    """The link goes down and up in turn."""
    delay: options.Delay = _absent()
    """What crosses the link takes longer."""
    cut: options.OnAPart = _absent()
    """Nothing gets through a link, a NIC, a switch or a node's NICs."""
    throttle: options.Throttle = _absent()
    """A link, a NIC, a switch or a node's NICs lose bandwidth."""
    store_crash: options.StoreCrash = _absent()
    """The process that serves the store is killed."""
    store_slow: options.StoreSlow = _absent()
    """Store calls take longer."""
    lost_write: options.LostWrite = _absent()
    """A write to the store seems to succeed, and never arrives."""

    _fault: Fault = PrivateAttr()

    @property
    def fault(self) -> Fault:
        return self._fault

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, read: Any, info: ValidationInfo) -> FaultEntry:
        assert isinstance(info.context, Scope)
        entry: FaultEntry = read(data)
        if len(entry.model_fields_set) != 1:
            raise Mistake("expected one fault, as in crash: {rank: 1, before: all_reduce, nth: 3}")
        (name,) = entry.model_fields_set
        kind, spec = FaultKind(name.rstrip("_")), getattr(entry, name)
        try:
            aim, trigger = spec.aim(kind, info.context), spec.trigger(kind)
            trigger = for_a_script(trigger, aim["ranks"], info.context)
        except Mistake as mistake:
            raise Mistake(str(mistake), kind.value, *mistake.keys) from None
        details = {key: value for key, value in spec if key in _CARRIED_OVER}
        entry._fault = Fault(0, kind, one_line(data)[1:-1], trigger, **aim, **details)
        return entry
