"""Ranks that speak the engine's protocol directly, for tests that need no torch.

A program is a generator function that takes a `ScriptedRank`, which has already joined one group.
"""

import itertools
from typing import NamedTuple

import numpy as np

from emulator.backends.nccl.rules import WatchdogSettings
from emulator.backends.registry import traits_of
from emulator.comm import protocol
from emulator.engine.engine import Engine
from emulator.hosts.generator.host import GeneratorHost
from emulator.kernel.choices import Choices
from emulator.model.job import Function, Isolation, Job
from emulator.model.operations import POINT_TO_POINT, Signature
from emulator.model.source import CallSite
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.units import SECOND
from emulator.scenario.base import Scope
from emulator.scenario.loading import numbered, read_fault

TIMEOUT = 10 * SECOND
BACKENDS = ["gloo", "nccl", "ucc"]


def floats(*values):
    return np.array(values, np.float32).tobytes()


def values_of(completion):
    return [np.frombuffer(part, np.float32).tolist() for part in completion.payload]


class ScriptedRank:
    def __init__(self, index, size, backend, watchdog, host):
        self.index, self.size, self.now = index, size, 0
        self.ended, self.interim = {}, {}  # completions, by operation
        self.tell = host.notes.append
        self._backend, self._watchdog = backend, watchdog
        self._uses_streams = traits_of(backend).uses_streams
        self._ops, self._seqs = itertools.count(), [itertools.count(1), itertools.count(1)]

    def ask(self, request):
        reply = yield request
        self.now = reply.now
        for completion in reply.completions:
            (self.interim if completion.is_interim else self.ended)[completion.op] = completion
        return reply.answer

    def live(self, program):
        yield protocol.Exit()  # the host discards the first request
        spec = GroupSpec(protocol.RUN_STORE, "pg/", "0", self.index, self.size, (), True)
        if self._uses_streams:
            watchdog = self._watchdog if self._backend == "nccl" else None
            register = protocol.RegisterGroup(spec, CallSite(), self._backend, watchdog)
            self.group = yield from self.ask(register)
        else:
            self.group = yield from self.ask(
                protocol.JoinGroup(spec, CallSite(), TIMEOUT, self._backend)
            )
        yield protocol.Exit(value=(yield from program(self)))

    def _fields(self, kind, parts, after=(), has_data=True, nbytes=None, **signature):
        nbytes = len(parts[0]) if nbytes is None and parts else nbytes or 0
        signature = Signature(kind, "float32", ((nbytes // 4,),), nbytes, **signature)
        seq = next(self._seqs[kind in POINT_TO_POINT])
        launch = protocol.StreamLaunch(after, seq, "Work") if self._uses_streams else None
        fields = next(self._ops), self.group, seq, signature, CallSite(), TIMEOUT
        return protocol.Post(*fields, parts if has_data else None, launch=launch)

    def post(self, kind, *parts, **options):
        self.tell(post := self._fields(kind, parts, **options))
        return post.op

    def call(self, kind, *parts, **options):
        """A blocking call, as one request. Returns its completion."""
        request = protocol.BlockingPost(*self._fields(kind, parts, **options))
        yield from self.ask(request)
        return (yield from self.wait(request.op))

    def wait(self, op, timeout=None):
        """Returns the completion, or the error that the wait raises."""
        since = self.now
        while op not in self.ended:
            if error := (yield from self.ask(protocol.Await(op, CallSite(), timeout, since))):
                return error
        return self.ended[op]

    def sleep(self, duration):
        until = self.now + duration
        while self.now < until:
            yield from self.ask(protocol.Sleep(until, CallSite(), polls=0))


class ScriptedRun(NamedTuple):
    values: list
    trace: object
    stderr: list


def run_scripted(program, size, backend, faults=(), watchdog=None, choices=None):
    """`faults` must have timers, since these ranks count no calls."""
    watchdog = watchdog or WatchdogSettings.read("", {}, 0, True)
    faults = numbered(read_fault(list(faults), Scope(size), "the fault"))
    function = Function(program, is_steps=True)
    job = Job(function, size, Isolation.THREAD, faults=faults, teardown=False)
    hosts = [GeneratorHost(None) for _ in range(size)]
    for index, host in enumerate(hosts):
        host.adopt(ScriptedRank(index, size, backend, watchdog, host).live(program))
    engine = Engine(job, hosts, choices or Choices(0))
    trace = engine.run()
    return ScriptedRun(engine.values, trace, [host.output.text("stderr") for host in hosts])
