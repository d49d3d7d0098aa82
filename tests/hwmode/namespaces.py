"""Skipping the tests that need network namespaces."""

import functools
import subprocess
import sys

import pytest

# Not through dryrank, or a fault in it would skip its own tests.
_PROBE = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", ": <> /dev/net/tun"]


@functools.cache
def _can_make_them():
    try:
        return (
            sys.platform == "linux" and not subprocess.run(_PROBE, capture_output=True).returncode
        )
    except FileNotFoundError:
        return False


def need_namespaces():
    if not _can_make_them():
        pytest.skip("this machine does not let a user make network namespaces")
