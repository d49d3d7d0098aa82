"""A fault as it is written, and how it becomes a `Fault`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PrivateAttr, ValidationInfo, create_model, model_validator

from emulator.model.faults.fault import FAULTS, Fault, FaultKind
from emulator.scenario.base import BadValue, ScenarioModel, Scope
from emulator.scenario.document import one_line
from emulator.scenario.fault_options import OPTIONS
from emulator.scenario.fault_triggers import with_group_as_members

# An option with the name of a field of `Fault` is copied to it. `ranks` must be resolved first.
_COPIED = {field.name for field in dataclasses.fields(Fault)} - {"ranks"}

if TYPE_CHECKING:
    _FaultKeys = ScenarioModel
else:
    _FaultKeys = create_model(
        "_FaultKeys",
        __base__=ScenarioModel,
        **{
            kind.value: (OPTIONS[kind], Field(None, description=spec.description))
            for kind, spec in FAULTS.items()
        },
    )


class FaultEntry(_FaultKeys):
    noun: ClassVar[str] = "fault"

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
            example = "crash: {rank: 1, before: all_reduce, nth: 3}"
            raise BadValue(f"expected one fault, as in {example}")
        (name,) = entry.model_fields_set
        kind, options = FaultKind(name), getattr(entry, name)
        try:
            targets, trigger = options.targets(info.context), options.trigger(kind)
            trigger = with_group_as_members(trigger, targets["ranks"], info.context)
        except BadValue as error:
            raise BadValue(str(error), name, *error.keys) from None
        copied = {key: value for key, value in options if key in _COPIED}
        entry._fault = Fault(0, kind, one_line(data)[1:-1], trigger, **targets, **copied)
        return entry
