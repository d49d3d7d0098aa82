"""A step: one key that names what to do, with its options as the value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PrivateAttr, ValidationInfo, create_model, model_validator

from emulator.model.operations import OPERATIONS, Extent, OperationSpec, Role
from emulator.scenario import step_options as takes
from emulator.scenario.base import BadValue, ScenarioModel, fold_case
from emulator.scenario.document import one_line
from emulator.scenario.selections import Participants
from emulator.scenario.values import NonNegativeInt

# Keys that are valid only beside another key.
_COMPANIONS = {"steps": "repeat", "fallback": "attempt"}
# Collectives with options that do not follow from the table of operations.
_SPECIAL_OPTIONS: dict[str, type[ScenarioModel]] = {
    "all_to_all_single": takes.AllToAllSingle,
    "monitored_barrier": takes.MonitoredBarrier,
}
_WITH_SHARES = {
    function
    for operation in OPERATIONS.values()
    if operation.has_shares
    for function in operation.functions
}


def _absent(alias: str | None = None) -> Any:
    return Field(None, alias=alias)


def _options_of(function: str, operation: OperationSpec) -> type[ScenarioModel]:
    """Returns the options of the step that calls this collective of torch.distributed."""
    if function in _SPECIAL_OPTIONS:
        return _SPECIAL_OPTIONS[function]
    if function.endswith("_coalesced"):
        return takes.CoalescedReduction if operation.reduces else takes.Coalesced
    if operation.reduces:
        return takes.Reduce if operation.root else takes.Reduction
    if operation.root:
        return takes.FromRoot if operation.root is Role.SOURCE else takes.ToRoot
    return takes.Barrier if operation.input is Extent.NOTHING else takes.Collective


if TYPE_CHECKING:
    _CollectiveSteps = ScenarioModel
else:
    _CollectiveSteps = create_model(
        "_CollectiveSteps",
        __base__=ScenarioModel,
        **{
            function: (_options_of(function, operation), _absent())
            for operation in OPERATIONS.values()
            if not operation.is_message
            for function in operation.functions
        },
    )


class Step(_CollectiveSteps):
    noun: ClassVar[str] = "step"

    send: takes.Send = _absent()
    recv: takes.Receive = _absent()
    isend: takes.Send = _absent()
    irecv: takes.Receive = _absent()
    batch_isend_irecv: list[Step] = _absent()
    """isend and irecv steps that start together."""
    wait: takes.Wait = _absent()

    all_gather_object: takes.WithObject = _absent()
    broadcast_object_list: takes.ObjectFromRoot = _absent()
    gather_object: takes.ObjectToRoot = _absent()
    scatter_object_list: takes.ObjectFromRoot = _absent()
    send_object_list: takes.SendObject = _absent()
    recv_object_list: takes.ReceiveObject = _absent()

    new_group: takes.NewGroup = _absent()
    destroy_process_group: takes.OnGroup = _absent()
    init_process_group: takes.Init = _absent()

    store_set: takes.WithText = _absent()
    store_get: takes.OnKey = _absent()
    store_add: takes.WithAmount = _absent()
    store_append: takes.WithText = _absent()
    store_compare_set: takes.CompareSet = _absent()
    store_wait: takes.OnKey = _absent()
    store_check: takes.OnKey = _absent()
    store_delete_key: takes.OnKey = _absent()
    store_queue_push: takes.WithText = _absent()
    store_queue_pop: takes.OnKey = _absent()

    control_barrier: takes.OnKey = _absent()
    control_broadcast: takes.TextFromRoot = _absent()
    control_gather: takes.TextToRoot = _absent()
    control_scatter: takes.TextFromRoot = _absent()
    control_all_gather: takes.WithText = _absent()
    control_all_sum: takes.WithAmount = _absent()

    compute: takes.Compute = _absent()
    """Passes time."""
    read: takes.Touch = _absent()
    """Reads an earlier result."""
    write: takes.Touch = _absent()
    """Adds one to an earlier result, in place."""
    fail: takes.Raise = _absent("raise")
    """Raises a RuntimeError."""
    exit: takes.Options = _absent()
    """Finishes here."""
    repeat: NonNegativeInt = _absent()
    """Runs `steps` this many times."""
    steps: list[Step] = _absent()
    attempt: list[Step] = _absent("try")
    """If one of these raises, the rest are left out and those under `except` run."""
    fallback: list[Step] = _absent("except")

    ranks: Participants | None = None
    """Only these ranks take the step."""

    _line: int = PrivateAttr(0)
    _action: str = PrivateAttr("")

    @property
    def line(self) -> int:
        return self._line

    @property
    def action(self) -> str:
        return self._action

    @property
    def options(self) -> Any:
        return getattr(self, self.action)

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, data: Any, read: Any, info: ValidationInfo) -> Step:
        """A step that needs no options may be a bare word."""
        assert info.context is not None
        line = getattr(data, "line", 0)
        data = {data: None} if isinstance(data, str) else data
        positions = getattr(data, "positions", {}).values()
        line = min((position.line for position in positions), default=line)
        if not line:
            info.context.listing.append(one_line(data)[1:-1][:200])
            line = len(info.context.listing)
        if isinstance(data, dict):
            _check_indentation(data)
        step: Step = read(data)
        step._line, step._action = line, step._find_action()
        if None not in (step.ranks, getattr(step.options, "ranks", None)):
            raise BadValue("`ranks` is given twice, inside the step and beside it", "ranks")
        if hasattr(step.options, "name"):
            info.context.names.add(step.action)
        return step

    def _find_action(self) -> str:
        given = [name for name in type(self).model_fields if name in self.model_fields_set]
        actions = [name for name in given if name not in (*_COMPANIONS, "ranks")]
        for companion, action in _COMPANIONS.items():
            if companion in given and action not in given:
                raise BadValue(f"`{_key(companion)}` goes with `{_key(action)}`", _key(companion))
        if not actions:
            raise BadValue("an empty step")
        if len(actions) > 1:
            first, second = map(_key, actions[:2])
            raise BadValue(
                f"`{first}` and `{second}` are two steps; start each with a dash", second
            )
        if actions == ["repeat"] and "steps" not in given:
            raise BadValue("`repeat` needs `steps` beside it")
        for index, part in enumerate(self.batch_isend_irecv or ()):
            if part.action not in ("isend", "irecv"):
                raise BadValue("a batch holds only isend and irecv", "batch_isend_irecv", index)
        return actions[0]


def _key(name: str) -> str:
    return Step.model_fields[name].alias or name


def _check_indentation(data: dict[str, Any]) -> None:
    """Catches an option that is indented too little, which would read as an unknown step."""
    fields = {spec.alias or name: spec.annotation for name, spec in Step.model_fields.items()}
    for step in data:
        model = fields.get(fold_case(step))
        options = model.keys() if isinstance(model, type) and ScenarioModel in model.__mro__ else ()
        for key in data:
            if fold_case(key) in options and fold_case(key) not in fields:
                raise BadValue(f"`{key}` belongs inside `{step}`; indent it further", key)


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for inner in (step.steps, step.attempt, step.fallback, step.batch_isend_irecv):
            yield from every_step(inner or ())


def most_bytes(steps: Sequence[Step], world: int) -> int:
    """Returns the most memory that one step's tensors take on one rank."""

    def size(step: Step) -> int:
        options = step.options
        splits = getattr(options, "input_split_sizes", None) or ()
        shares = max(sum(splits), world if step.action in _WITH_SHARES else 1)
        return int(options.nbytes * shares * getattr(options, "count", 1))

    with_tensors = (s for s in every_step(steps) if isinstance(s.options, takes.WithTensor))
    return max(map(size, with_tensors), default=0)
