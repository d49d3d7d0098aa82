"""torch's own tests of `torch.distributed`, unchanged, from the installed wheel.

    BACKEND=nccl pytest --dryrank tests/torch_suite/suite.py

torch reads BACKEND and WORLD_SIZE on import, so this is only collected when it is named.
"""

import os

os.environ.setdefault("BACKEND", "gloo")
os.environ.setdefault("WORLD_SIZE", "4")

from torch.testing._internal.distributed import distributed_test

pytest_plugins = ["tests.torch_suite.plugin"]


class TestTorch(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
