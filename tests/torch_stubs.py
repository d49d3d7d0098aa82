"""The names and signatures that the installed torch declares, to hold the stand-ins to.

A surface maps each name to its overloads, and an attribute or a nested class to none. Annotations
are text, every default is `...`, and `self` is left out.
"""

import ast
import functools
import inspect
import re
from inspect import Parameter, Signature
from pathlib import Path

import torch

_NOT_TORCHS = re.compile(r"__(doc|module|dict|weakref|annotations)__|_pybind11_")


def stub_surface(module, qualname=""):
    """What a `.pyi` file says of a module, or of a class in it without its bases.

    The stubs also cover what this build lacks, such as NCCL, but they lag behind the bindings.
    """
    body = _stub(module).body
    for name in filter(None, qualname.split(".")):
        classes = (node for node in body if isinstance(node, ast.ClassDef) and node.name == name)
        body = next((node.body for node in classes), [])
    surface = {}
    for node in body:
        if isinstance(node, ast.FunctionDef):
            decorators = [ast.unparse(each) for each in node.decorator_list]
            overloads = surface.setdefault(node.name, [])
            if not any(each.endswith(("property", ".setter")) for each in decorators):
                overloads.append(_signature(node.args))
        elif isinstance(node, ast.ClassDef):
            surface[node.name] = []
        elif isinstance(node, ast.AnnAssign):
            surface[node.target.id] = []
    return surface


def binding_surface(cls):
    """What pybind11 has bound to a class and its bases. Pass the real class, not its stand-in."""
    bases = [base for base in cls.__mro__ if base.__name__ not in ("object", "pybind11_object")]
    names = {name for base in bases for name in vars(base) if not _NOT_TORCHS.match(name)}
    return {name: binding_signatures(getattr(cls, name)) for name in sorted(names)}


def binding_signatures(function):
    """Reads pybind11's docstring. Parameters that the binding has not named are positional."""
    if not inspect.isroutine(function):
        return []
    heads = rf"^(?:\d+\. )?{re.escape(function.__name__)}\((.*)\) -> "
    found = re.findall(heads, function.__doc__ or "", re.MULTILINE)
    return [_signature(ast.parse(f"def f({_as_python(each)}): ...").body[0].args) for each in found]


def unaccepted(stand_in, overloads):
    """Returns why a callable, bound or a class, rejects calls that these overloads take."""
    own, reasons = inspect.signature(stand_in), []
    for overload in overloads:
        for args, kwargs in calls_of(overload, lambda parameter: None):
            try:
                own.bind(*args, **kwargs)
            except TypeError as error:
                reasons.append(f"{overload}: {error}")
    return list(dict.fromkeys(reasons))


def calls_of(signature, value_for):
    """Yields (args, kwargs): with and without the optional ones, by position and by keyword."""
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    every = [each for each in signature.parameters.values() if each.kind not in variadic]
    required = [each for each in every if each.default is Parameter.empty]
    for given in (required, every) if required != every else (every,):
        for kinds in (
            (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD),
            (Parameter.POSITIONAL_ONLY,),
        ):
            args = [value_for(each) for each in given if each.kind in kinds]
            yield args, {each.name: value_for(each) for each in given if each.kind not in kinds}


@functools.cache
def _stub(module):
    path = Path(torch.__file__).parent.parent.joinpath(*module.split("."))
    file = path / "__init__.pyi" if (path / "__init__.pyi").exists() else path.with_suffix(".pyi")
    return ast.parse(file.read_text())


def _as_python(parameters):
    """A docstring has reprs for defaults, and C++ names for classes that were bound later."""
    count = 1
    while count:
        parameters, count = re.subn(r"<[^<>]*>", "_", parameters)
    parameters = parameters.replace("::", ".")
    return re.sub(r"(\barg\d+: (?!.*\barg\d+: ).*?)(?=, \*|$)", r"\1, /", parameters)


def _signature(arguments):
    def parameter(node, kind, has_default=False):
        annotation = ast.unparse(node.annotation) if node.annotation else Parameter.empty
        default = ... if has_default else Parameter.empty
        return Parameter(node.arg, kind, default=default, annotation=annotation)

    positional = [(node, Parameter.POSITIONAL_ONLY) for node in arguments.posonlyargs]
    positional += [(node, Parameter.POSITIONAL_OR_KEYWORD) for node in arguments.args]
    required = len(positional) - len(arguments.defaults)
    found = [parameter(*each, at >= required) for at, each in enumerate(positional)]
    if arguments.vararg:
        found.append(parameter(arguments.vararg, Parameter.VAR_POSITIONAL))
    for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(parameter(node, Parameter.KEYWORD_ONLY, default is not None))
    if arguments.kwarg:
        found.append(parameter(arguments.kwarg, Parameter.VAR_KEYWORD))
    return Signature([each for each in found if each.name not in ("self", "cls")])
