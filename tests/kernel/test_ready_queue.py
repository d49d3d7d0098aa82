"""The queue of tasks that are ready."""

import pytest

from emulator.kernel.ready_queue import ReadyQueue
from emulator.kernel.tasks import Task


@pytest.mark.parametrize("place", range(4))
def test_a_task_is_discarded_among_others_with_its_index(place):
    queue, tasks = ReadyQueue(), [Task(0), Task(1), Task(1), Task(1)]
    for task in tasks:
        queue.add(task)
    queue.discard(tasks.pop(place))
    assert set(queue.last_first) == set(tasks)
