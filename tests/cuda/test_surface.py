"""Every name that this torch has for CUDA works on a virtual GPU, or is refused by name."""

import contextlib
import importlib
import inspect
import pkgutil
import re
import types
import warnings
from pathlib import Path

import pytest
import torch

from emulator.cuda.api.functions import FUNCTIONS
from emulator.cuda.stand_ins import with_originals
from emulator.errors import UnsupportedError
from tests.running import run
from tests.torch_stubs import calls_of, stub_surface, unaccepted

BINDING = r"_(?:cuda|accelerator|nccl|gds|host)_\w+"
# These need no GPU, or have tests of their own.
NOT_WALKED = {"amp", "sparse", "make_graphed_callables", "classproperty"}
# These are errors, tensor types, or tools that read and write files.
NOT_CALLED = re.compile(r"\w+(Error|Tensor|_in_file)|(export|dump)_\w+")
REAL = {  # taken before any run replaces them
    "stream": (torch.cuda.Stream, torch.Stream),
    "event": (torch.cuda.Event, torch.Event),
    "graph": (torch.cuda.CUDAGraph,),
    "properties": (torch.cuda._CudaDeviceProperties,),
    "generator": (torch.Generator,),
}
STUBS = {"properties": "_CudaDeviceProperties"}


def recorded_event():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def captured_graph():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
    return graph


def value_for(parameter):
    """A valid argument, by the parameter's name or else by its type."""
    name, annotation = parameter.name, str(parameter.annotation)
    if parameter.default not in (parameter.empty, ...):
        return parameter.default
    makers = {
        "new_states": lambda: [torch.cuda.get_rng_state()],
        "_?new_state": torch.cuda.get_rng_state,
        "_?state|generator|Generator": lambda: torch.Generator("cuda"),
        "device_type|peer_device|.*seed": lambda: 1,
        "device.*|stream_id|data_ptr|stream_ptr|res|code|root|debug_mode|warn_level": lambda: 0,
        "stream|Stream": torch.cuda.current_stream,
        "streams": lambda: [torch.cuda.Stream()],
        ".*event": recorded_event,
        "cuda_graph": torch.cuda.CUDAGraph,
        "inputs|outputs|tensors": lambda: [torch.ones(2, device=at) for at in (0, 1)],
        "tensor|obj": lambda: torch.ones(2, device=0),
        "fn|hook|cb": lambda: str,
        "msg|env|.*name|path.*|code_string": lambda: "",
        "fraction": lambda: 1.0,
        "pool": lambda: types.SimpleNamespace(
            id=torch.cuda.graph_pool_handle(), allocator_device=None
        ),
        "mempool_id": torch.cuda.graph_pool_handle,
        "allocator": lambda: torch.cuda.memory._CUDAAllocator(None),
    }
    if annotation == "Generator":
        name = "generator"
    if name == "other":
        name = "event" if "Event" in annotation else "stream"
    for pattern, make in makers.items():
        if re.fullmatch(pattern, name):
            return make()
    return "" if "str" in annotation else False if "bool" in annotation else 1


def outcome_of(function, signature, by_keyword):
    """Returns the error that the program would be blamed for, or None."""
    calls = list(calls_of(signature, value_for))
    if "*inputs" in str(signature):  # it needs at least one sequence, with an item for each stream
        calls = [([*calls[0][0], [1]], {})]
    for args, kwargs in calls if by_keyword else calls[::2]:
        try:
            result = function(*args, **kwargs)
            if isinstance(result, (contextlib.ContextDecorator, torch.cuda.graph)):
                with result:
                    pass
        except UnsupportedError:
            return "refused"
        except Exception as error:
            return repr(error)
    return None


def walked(walk):
    """Returns the refused names, given a generator of (name, outcome) to run in a rank."""

    def program(rank):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(walk())

    result = run(program, 1, gpus=2)
    assert result.values[0], str(result)
    (outcomes,) = result.values
    assert {name: error for name, error in outcomes.items() if error not in (None, "refused")} == {}
    return set(outcomes), {name for name, outcome in outcomes.items() if outcome}


def public_callables():
    for package in (torch.cuda, torch.accelerator):
        names = [each.name for each in pkgutil.iter_modules(package.__path__)]
        inner = (name for name in names if name[0] != "_" and name not in NOT_WALKED)
        for module in (
            package,
            *(importlib.import_module(f".{it}", package.__name__) for it in inner),
        ):
            for name, value in list(vars(module).items()):
                is_own = getattr(value, "__module__", None) == module.__name__
                if is_own and callable(value) and name[0] != "_" and name not in NOT_WALKED:
                    yield module, name, value


def signature_of(value):
    try:
        return inspect.signature(value)
    except ValueError:  # a class whose constructor is in C++
        return inspect.Signature()


def test_every_public_function_and_class_works_or_is_refused():
    found = [
        (module, name, signature_of(value))
        for module, name, value in public_callables()
        if not NOT_CALLED.fullmatch(name)
    ]

    def walk():
        for module, name, signature in found:
            yield f"{module.__name__}.{name}", outcome_of(getattr(module, name), signature, True)

    names, refused = walked(walk)
    assert len(names) > 130
    assert {"torch.cuda.current_blas_handle", "torch.cuda.memory.MemPool"} <= refused
    assert not {name for name in refused if re.search(r"random|nvtx|profiler|streams|stats", name)}


def test_every_binding_works_or_is_refused():
    stubs = stub_surface("torch._C")
    declared = {name: it[0] for name, it in stubs.items() if it and re.fullmatch(BINDING, name)}
    packages = (Path(package.__file__).parent for package in (torch.cuda, torch.accelerator))
    sources = "".join(file.read_text() for package in packages for file in package.glob("*.py"))
    used = {*re.findall(rf"_C\.({BINDING})", sources)}
    built = {name for name in dir(torch._C) if re.fullmatch(BINDING, name)}

    def walk():
        for name in used | built:
            yield name, None if callable(getattr(torch._C, name, None)) else "missing"
        for name, signature in declared.items():
            yield name, outcome_of(getattr(torch._C, name), signature, False)

    names, refused = walked(walk)
    assert len(names) > 110
    assert {"_cuda_getCurrentBlasHandle", "_nccl_all_reduce"} <= refused
    assert not {name for name in refused if re.search("Stream$|Device$|Stats$", name)}


@pytest.mark.parametrize("kind", REAL)
def test_every_member_of_an_object_works_or_is_refused(kind):
    members = {}
    for real in reversed(REAL[kind]):
        for base in reversed(real.__mro__[:-1]):
            if base.__name__ in stub_surface("torch._C"):
                stubs = stub_surface("torch._C", base.__name__)
                members |= {name: (it[0] if it else None, False) for name, it in stubs.items()}
            for name, value in vars(base).items():
                if inspect.isfunction(value):
                    members[name] = inspect.signature(value.__get__(base)), True
                else:
                    members.setdefault(name, (None, False))
    make = {
        "stream": lambda: torch.cuda.Stream(),
        "event": recorded_event,
        "graph": captured_graph,
        "properties": lambda: torch.cuda.get_device_properties(),
        "generator": lambda: torch.Generator("cuda"),
    }[kind]

    def walk():
        for name, (signature, by_keyword) in members.items():
            if name.startswith(("__", "_pybind")):
                continue
            try:
                member = getattr(make(), name)
            except UnsupportedError:
                yield name, "refused"
                continue
            if signature is None:
                yield name, None
            elif name in ("capture_begin", "capture_end"):  # each needs the other
                yield name, next(iter(unaccepted(member, [signature])), None)
            else:
                yield name, outcome_of(member, signature, by_keyword)

    names, refused = walked(walk)
    assert len(names - refused) >= 6


def test_a_function_that_is_replaced_takes_torchs_arguments():
    for path, original, override in with_originals(FUNCTIONS):
        if inspect.isfunction(inspect.unwrap(original)):
            bound = override.__get__(object())
            assert unaccepted(bound, [inspect.signature(original)]) == [], path
