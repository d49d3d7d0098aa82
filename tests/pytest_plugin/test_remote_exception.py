import pickle
import threading

import pytest

from dryrank.pytest_plugin.rank import remote_exception


def look_up(size):
    table = {"rows": 2}
    try:
        return table[size]
    except KeyError as error:
        raise ValueError("no such size") from error


def sent(error):
    packed = remote_exception.pack(error, with_locals=True)
    return remote_exception.unpack(pickle.loads(pickle.dumps(packed)))


def test_a_frame_keeps_its_function_its_arguments_and_its_locals():
    with pytest.raises(ValueError, match="no such size") as raised:
        look_up(3)
    error = sent(raised.value)
    entry = pytest.ExceptionInfo.from_exception(error).traceback[-1]
    assert str(entry.getsource()).startswith("def look_up(size):")
    assert [(name, repr(value)) for name, value in entry.frame.getargs()] == [("size", "3")]
    assert repr(entry.locals["table"]) == "{'rows': 2}"
    assert repr(error.__cause__) == "KeyError(3)"


def test_an_exception_that_cannot_be_pickled_keeps_its_name_its_text_and_its_base():
    class LockedError(LookupError):
        def __str__(self):
            return "it is locked"

    error = sent(LockedError(threading.Lock()))
    assert isinstance(error, LookupError)
    assert (type(error).__name__, str(error)) == ("LockedError", "it is locked")
