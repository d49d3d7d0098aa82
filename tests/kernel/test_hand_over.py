import threading

import pytest

from emulator.kernel.hand_over import HandOver


def supervise_one_thread(hand_over, turns):
    def take_turns():
        for _ in range(turns):
            with hand_over.lock:
                if hand_over.is_open:
                    hand_over.pass_turn()

    thread = threading.Thread(target=take_turns, name="task")
    try:
        hand_over.supervise(thread.start, lambda: False, interval=30)
    finally:
        thread.join()


def test_the_tasks_thread_passes_the_turn_until_the_main_thread_is_needed():
    def pass_turn():
        passed_on.append(threading.current_thread().name)
        return len(passed_on) < 3

    passed_on = []
    supervise_one_thread(HandOver(pass_turn), turns=5)
    assert passed_on == ["task"] * 3


def test_an_error_in_the_scheduler_is_raised_on_the_main_thread():
    with pytest.raises(ZeroDivisionError):
        supervise_one_thread(HandOver(lambda: 1 / 0), turns=1)


def test_the_main_thread_takes_over_when_a_turn_is_late():
    hand_over = HandOver(lambda: True)
    hand_over.supervise(lambda: None, lambda: True, interval=0.001)
    assert not hand_over.is_open
