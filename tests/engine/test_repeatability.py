import contextlib
import subprocess
import sys
import time
import uuid

import torch
import torch.distributed as dist

from emulator.kernel.choices import Choices
from emulator.launch.launcher import emulate
from emulator.model.job import Function, Isolation, Job
from tests.running import run


def program(rank, scale=1):
    store = dist.TCPStore("localhost", 1234, 3, rank == 0)
    ticket = store.add("tickets", 1)
    noise = torch.rand(5) * scale
    work = dist.all_reduce(noise, async_op=True)
    time.sleep(torch.rand(1).item())
    work.wait()
    dist.all_gather_object([None] * 3, "x" * (uuid.uuid4().int % 50))
    if rank:
        dist.send(noise * ticket, 0)
    sources = [dist.recv(noise) for _ in range(2 * (rank == 0))]
    dist.barrier()
    return ticket, sources


def digest(**options):
    return run(program, 3, **{"seed": 7, **options}).digest


@contextlib.contextmanager
def busy_cores():
    burners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def test_a_seed_gives_one_digest_in_a_hundred_runs_on_either_host_and_under_load():
    digests = {digest() for _ in range(70)}
    with busy_cores():
        digests |= {digest() for _ in range(20)} | {digest(isolation="process") for _ in range(10)}
    assert len(digests) == 1


def test_another_interpreter_gives_the_same_digest(request):
    code = "from tests.engine.test_repeatability import digest; print(digest())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=request.config.rootpath)
    assert printed.decode().strip() == digest()


def test_the_digest_covers_values_and_times():
    assert digest() != digest(args=(2,))
    naps = [run(lambda rank, nap: time.sleep(nap), args=(nap,)).digest for nap in (1, 2)]
    assert naps[0] != naps[1]


def test_seeds_give_different_schedules():
    tickets = {tuple(ticket for ticket, _ in run(program, 3, seed=s).values) for s in range(12)}
    assert len(tickets) > 2


def test_the_list_of_choices_alone_repeats_a_schedule():
    def tickets(rank):
        store = dist.TCPStore("localhost", 1234, 4, rank == 0)
        return [(dist.barrier(), store.add("tickets", 1))[1] for _ in range(3)]

    def job(seed):
        return Job(Function(tickets), 4, Isolation.THREAD, seed=seed, backend="gloo")

    first = emulate(job(5))
    again = emulate(job(0), choices=Choices(0, first.trace.choices))
    assert again.values == first.values != emulate(job(0)).values
    assert again.trace.digest == first.trace.digest


def test_seed_zero_always_takes_the_plainest_option():
    choices = Choices(0)
    assert [choices.pick(options) for options in (5, 1, 3)] == [0, 0, 0]
    assert choices.made == [0, 0]
