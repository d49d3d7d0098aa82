"""Finding and loading libucc."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import os

PREFIX_VARIABLE = "DRYRANK_UCC"
_FILE = "libucc.so.1"
_HOW_TO_INSTALL = (
    "install it with `micromamba create --yes --prefix ~/ucc --channel conda-forge ucc`, "
    f"and set {PREFIX_VARIABLE}=~/ucc"
)


def _path() -> str:
    prefix = os.environ.get(PREFIX_VARIABLE)
    return os.path.join(os.path.expanduser(prefix), "lib", _FILE) if prefix else _FILE


def lack() -> str | None:
    """Says what is missing without loading the library, which hooks `mmap` and signals."""
    if (path := _path()) == _FILE:
        is_there, where = _is_on_the_loaders_path(), "the UCC library is not installed"
    else:
        is_there, where = os.path.isfile(path), f"{PREFIX_VARIABLE} leads to no {path}"
    return None if is_there else f"{where}; {_HOW_TO_INSTALL}"


def _is_on_the_loaders_path() -> bool:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    is_listed = any(os.path.isfile(os.path.join(folder, _FILE)) for folder in folders)
    return is_listed or ctypes.util.find_library("ucc") is not None


@functools.cache
def load() -> ctypes.CDLL:
    """Raises OSError if it can't. Every handle is passed as a `c_void_p`."""
    for variable in ("UCC_LOG_FILE", "UCX_LOG_FILE"):
        os.environ.setdefault(variable, "stderr")  # or the logs go among the program's output
    ucc = ctypes.CDLL(_path())
    ucc.ucc_status_string.restype = ucc.ucc_get_version_string.restype = ctypes.c_char_p
    return ucc


def version() -> str:
    return str(load().ucc_get_version_string().decode())


def describe(status: int) -> str:
    return str(load().ucc_status_string(status).decode())
