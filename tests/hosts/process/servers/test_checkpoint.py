import subprocess
import sys

import pytest

# A checkpoint covers the whole interpreter, so this has one of its own.
CACHES = """if True:
    import functools, sys
    from emulator.hosts.process.servers.checkpoint import Checkpoint

    lookup = functools.lru_cache({size})(lambda key: {{"key": key}})
    lookup("before")

    def main():
        checkpoint = Checkpoint()
        checkpoint.advance()
        for keys in ([], ["new"], [], ["before", "before"], []):
            for key in keys:
                lookup(key)
            checkpoint.restore()
            print(lookup.cache_info().currsize, end=" ")

    main()
"""


@pytest.mark.parametrize("size", [4, None])
def test_a_cache_that_a_rank_has_added_to_is_emptied_and_never_refilled(size):
    printed = subprocess.check_output([sys.executable, "-c", CACHES.format(size=size)], text=True)
    assert printed.split() == ["1", "0", "0", "0", "0"]
