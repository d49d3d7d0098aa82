import math

from emulator.kernel.clock import Timeline


def run_out(timeline):
    while (time := timeline.next_time()) != math.inf:
        timeline.step(time)


def test_what_arrives_exactly_at_its_deadline_is_in_time():
    timeline, happened = Timeline(), []
    deadline = timeline.deadline(5, lambda: happened.append("expired"))
    timeline.after(5, lambda: setattr(deadline, "action", None))
    run_out(timeline)
    assert happened == []


def test_a_deadline_that_was_called_off_takes_no_time():
    timeline, happened = Timeline(), []
    timeline.deadline(100, lambda: happened.append(timeline.now)).action = None
    timeline.deadline(7, lambda: happened.append(timeline.now))
    timeline.after(3, lambda: happened.append(timeline.now))
    run_out(timeline)
    assert (happened, timeline.now) == ([3, 7], 7)
