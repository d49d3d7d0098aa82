import math

from emulator.kernel.clock import CallbackTimer, Clock


def run_out(clock):
    clock.settle()
    while not clock.is_stopped and (time := clock.next_time()) != math.inf:
        clock.advance(time)


def test_what_arrives_exactly_at_its_deadline_is_in_time():
    clock, happened = Clock(), []
    timer = clock.deadline(5, lambda: happened.append("expired"))
    clock.after(5, timer.cancel_deadline)
    run_out(clock)
    assert happened == []


def test_a_cancelled_deadline_takes_no_time():
    clock, happened = Clock(), []
    clock.deadline(100, lambda: happened.append(clock.now)).cancel_deadline()
    clock.deadline(7, lambda: happened.append(clock.now))
    clock.after(3, lambda: happened.append(clock.now))
    run_out(clock)
    assert (happened, clock.now) == ([3, 7], 7)


def test_an_instant_runs_its_actions_then_its_polls_then_its_deadlines():
    clock, happened = Clock(), []
    clock.deadline(5, lambda: happened.append("deadline"))
    clock.after_poll(5, lambda: happened.append("poll"))
    clock.after(5, lambda: clock.after(0, lambda: happened.append("effect")))
    clock.after(5, lambda: clock.call_next(lambda: happened.append("urgent")))
    clock.after(5, lambda: happened.append("action"))
    run_out(clock)
    assert happened == ["urgent", "action", "effect", "poll", "deadline"]


def test_the_effects_of_one_deadline_come_before_the_next_deadline():
    clock, happened = Clock(), []
    clock.deadline(5, lambda: clock.after(0, second.cancel_deadline))
    second = clock.deadline(5, lambda: happened.append("expired"))
    run_out(clock)
    assert happened == []


def test_a_timer_that_is_set_again_can_keep_its_place():
    clock, happened = Clock(), []
    first, second = (CallbackTimer(lambda name=name: happened.append(name)) for name in "ab")
    clock.set_deadline(first, 5)
    clock.set_deadline(second, 9)
    first.cancel_deadline()
    clock.set_deadline(first, 9, keeps_order=True)
    run_out(clock)
    assert happened == ["a", "b"]


def test_a_stopped_clock_runs_nothing_more_of_its_instant():
    clock, happened = Clock(), []
    clock.after(1, lambda: setattr(clock, "is_stopped", True))
    clock.after(1, lambda: happened.append("too late"))
    run_out(clock)
    assert happened == []


def test_only_a_deadline_is_told_from_an_action_or_a_poll():
    clock = Clock()
    clock.deadline(10, list)
    assert clock.is_only_a_deadline(clock.next_time())
    clock.after_poll(4, list)
    assert (clock.next_time(), clock.next_time_ignoring_polls()) == (4, 10)
    assert not clock.is_only_a_deadline(clock.next_time())
