import runpy

from emulator.intercept import loops

PROGRAM = """
    import sys

    class Waiter:
        @staticmethod
        def wait(note):
            note(sys._getframe())
            while note(sys._getframe()) or any(note(sys._getframe()) for _ in "once"[:1]):
                pass
"""


def test_a_loops_condition_is_found_in_a_method_and_in_a_generator_within_it(script):
    seen = []
    waiter = runpy.run_path(script(PROGRAM, "whole.py"))["Waiter"]
    waiter.wait(lambda frame: seen.append(loops.is_at_a_condition(frame)))
    assert seen == [False, True, True]


def test_only_the_function_in_hand_is_parsed(script):
    seen = []
    waiter = runpy.run_path(script(PROGRAM, "part.py"))["Waiter"]
    script(PROGRAM + "\n    this would not parse", "part.py")
    waiter.wait(lambda frame: seen.append(loops.is_at_a_condition(frame)))
    assert seen[:2] == [False, True]
