import math

import pytest

from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Process, Scheduler, Task
from emulator.kernel.wait_history import WaitHistory


@pytest.fixture
def scheduler():
    return Scheduler(Choices(0))


def turns(scheduler):
    """Runs until nothing is left. Returns the time, the task and the result of each turn."""
    found = []
    while True:
        scheduler.settle()
        if (task := scheduler.choose()) is not None:
            if scheduler.dispatch(task):
                found.append((scheduler.now, task.index, task.result))
        elif (time := scheduler.next_time()) == math.inf:
            return found
        else:
            scheduler.advance(time)


def start_waiting(scheduler, index=0, **options):
    def steps():
        scheduler.park(task, "a reason", **options)
        return (yield)

    task = Task(index)
    scheduler.proceed(task, steps())
    return task


@pytest.mark.parametrize("count", [3, 40])
def test_ready_tasks_run_in_the_order_of_their_indices(scheduler, count):
    for index in reversed(range(count)):
        scheduler.proceed(Task(index))
    assert [index for _, index, _ in turns(scheduler)] == list(range(count))


def test_a_seeds_choices_repeat_its_order():
    def order(choices):
        scheduler = Scheduler(choices)
        for index in range(8):
            scheduler.proceed(Task(index))
        return [index for _, index, _ in turns(scheduler)]

    shuffled = order(seeded := Choices(5))
    assert sorted(shuffled) != shuffled == order(Choices(0, seeded.made))


def test_a_task_that_is_woken_in_time_loses_its_timeout(scheduler):
    task = start_waiting(scheduler, timeout=100)
    scheduler.after(7, lambda: scheduler.wake(task))
    assert task.wait == "a reason"
    assert (turns(scheduler), task.wait, scheduler.now) == ([(7, 0, True)], None, 7)


def test_a_task_that_nobody_wakes_times_out(scheduler):
    start_waiting(scheduler, timeout=100)
    assert turns(scheduler) == [(100, 0, False)]


def test_waking_twice_gives_one_turn(scheduler):
    task = start_waiting(scheduler)
    scheduler.wake(task)
    scheduler.wake(task)
    assert turns(scheduler) == [(0, 0, True)]


def test_only_an_interruptible_wait_is_interrupted(scheduler):
    for index in range(2):
        scheduler.interrupt(start_waiting(scheduler, index, timeout=9, is_interruptible=index == 1))
    assert turns(scheduler) == [(0, 1, True), (9, 0, False)]


@pytest.mark.parametrize(("thaw", "expected"), [(500, [(500, 0, False)]), (math.inf, [])])
def test_a_frozen_task_notices_its_timeout_only_when_it_thaws(scheduler, thaw, expected):
    start_waiting(scheduler, timeout=100).frozen_until = thaw
    assert turns(scheduler) == expected


def test_a_task_that_has_failed_runs_a_nanosecond_later(scheduler):
    task = start_waiting(scheduler, is_interruptible=True)
    scheduler.interrupt(task)
    task.failed_at = scheduler.now
    assert turns(scheduler) == [(1, 0, True)]


def test_a_pause_cannot_be_woken(scheduler):
    task = Task(0)
    scheduler.proceed(task, scheduler.pause(task, 30))
    scheduler.wake(task)
    assert turns(scheduler) == [(30, 0, None)]


def test_a_killed_task_gets_no_turn_and_its_steps_are_closed(scheduler):
    def steps():
        try:
            scheduler.park(parked, "a reason", timeout=100)
            yield
        finally:
            closed.append(scheduler.now)

    closed, parked, ready = [], Task(0), Task(1)
    scheduler.proceed(parked, steps())
    scheduler.proceed(ready)
    scheduler.kill(parked)
    scheduler.kill(ready)
    assert (turns(scheduler), closed, scheduler.now) == ([], [0], 0)


def test_a_snapshot_of_waits_does_not_change_afterwards(scheduler):
    def snapshot():
        changed, scheduler.changed = scheduler.changed, set()
        return history.snapshot((task.index, task.wait) for task in changed)

    tasks = [start_waiting(scheduler, index) for index in range(3)]
    history, scheduler.changed = WaitHistory((task.index, task.wait) for task in tasks), set()
    scheduler.wake(tasks[0])
    scheduler.wake(tasks[2])
    turns(scheduler)
    earlier = snapshot()
    scheduler.park(tasks[0], "another")
    assert list(snapshot().items()) == [(0, "another"), (1, "a reason")]
    assert (0 in earlier, earlier[1], dict(earlier)) == (False, "a reason", {1: "a reason"})
    assert list(history.first) == [0, 1, 2]


def with_threads(scheduler, index, count):
    tasks = [Task(index, result=number) for number in range(count)]
    process = Process(dict(enumerate(tasks)))
    for task in tasks:
        task.process = process
    for task in reversed(tasks):
        scheduler.proceed(task)
    return process


def test_a_rank_is_chosen_first_and_then_the_thread_that_has_been_ready_longest(scheduler):
    with_threads(scheduler, 1, 2)
    with_threads(scheduler, 0, 2)
    assert [turn[1:] for turn in turns(scheduler)] == [(0, 1), (0, 0), (1, 1), (1, 0)]


def test_a_rank_that_keeps_its_turn_goes_before_a_lower_one(scheduler):
    scheduler.proceed(Task(0))
    scheduler.keeps_turn = with_threads(scheduler, 1, 2)
    assert [turn[1] for turn in turns(scheduler)] == [1, 0, 1]


def test_a_killed_thread_leaves_the_others_of_its_rank_ready(scheduler):
    scheduler.kill(with_threads(scheduler, 0, 3).tasks[0])
    assert [turn[2] for turn in turns(scheduler)] == [2, 1]
