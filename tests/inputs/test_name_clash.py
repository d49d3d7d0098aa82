"""Projects that have an `emulator` or a `hwmode` of their own."""

import os
import subprocess
import sys

import pytest

MESSAGE = "dryrank has a package of this name; rename yours"
TESTS = """
    import pytest
    from {name} import X

    def test_unrelated():
        assert X == 1

    @pytest.mark.ranks(2)
    def test_marked(rank):
        pass

    def test_fixture(dryrank_run):
        pass
"""


def python(*args):
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("file", ["emulator.py", "hwmode/__init__.py"])
def test_python_and_the_module_say_what_to_rename(script, file):
    script("X = 1", file)
    message = f"{os.path.abspath(file.removesuffix('/__init__.py'))}: {MESSAGE}\n"
    assert python("-c", "from dryrank import run")[1].endswith(f"ImportError: {message}")
    assert python("-m", "dryrank", "run", script("pass")) == (2, f"dryrank: {message}")


def test_pytest_fails_only_the_tests_that_need_dryrank(script):
    script("X = 1", "emulator.py")
    script(TESTS.format(name="emulator"), "test_it.py")
    script("world: 2\nsteps: [barrier]\n", "s.yaml")
    command = "-m", "pytest", "-pdryrank.pytest_plugin", "-rN"
    said = python(*command)[1]
    assert "1 failed, 1 passed, 2 errors" in said
    assert said.count(MESSAGE) == 3
    status, said = python(*command, "--dryrank")
    assert (status, MESSAGE in said, "Traceback" in said) == (4, True, False)


@pytest.mark.parametrize("name", ["emulator", "hwmode"])
def test_a_script_is_refused_if_one_of_its_modules_imports_the_name(script, command, name):
    script("X = 1", f"job/{name}.py")
    script(f"import os, {name}", "job/model.py")
    status, _, err = command("run", script("import model", "job/train.py"))
    assert (status, f"{name}.py: {MESSAGE}" in err) == (2, True)
