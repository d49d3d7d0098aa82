"""Running outside programs in a network namespace that has only loopback."""

import functools
import subprocess

_UNSHARE = ["unshare", "--map-root-user", "--net", "--uts"]
_SET_UP = ["sh", "-c", 'hostname localhost && ip link set lo up && exec "$@"', "sh"]


def on_loopback(command):
    return [*_UNSHARE, *_SET_UP, *map(str, command)]


@functools.cache
def can_isolate():
    try:
        return not subprocess.run(on_loopback(["true"]), capture_output=True).returncode
    except FileNotFoundError:
        return False
