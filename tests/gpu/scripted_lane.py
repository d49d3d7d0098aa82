"""A lane's server whose tasks misbehave as their names say. It starts quickly, without torch."""

import contextlib
import os
import subprocess
import time


@contextlib.contextmanager
def serve():
    def answers_to(task):
        if task == "crash":
            os._exit(1)
        if task == "hang":
            yield subprocess.Popen(["sleep", "600"], start_new_session=True).pid
            time.sleep(600)
        yield os.getpid()

    yield answers_to


def fail_to_start():
    os._exit(1)
