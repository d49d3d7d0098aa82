"""A rank's calls of a store whose keys the engine keeps."""

from __future__ import annotations

import functools
from typing import Any

from emulator.client.backoff import Backoff
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.faults.firing import FaultFiring
from emulator.client.faults.store_calls import StoreAttempt, call_store
from emulator.comm.protocol import StoreCall
from emulator.model.faults.fault import STORE_CALLS
from emulator.model.units import MICROSECOND

_MOST_ANSWERS_KEPT = 1000


class StoreClient:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: dict[object, object] = {}
        self._backoff = Backoff(client, MICROSECOND, free_looks=5000)

    def call(self, call: StoreCall, faults: FaultFiring | None) -> Blocking[Any]:
        client, method = self._client, call.verb.removesuffix("_blocking")
        if faults is not None and method in STORE_CALLS:
            attempt = StoreAttempt(
                method,
                call.keys,
                call.site,
                0 if call.verb == "queue_pop" else call.timeout,
                make=functools.partial(client.request, call),
                lose=functools.partial(self._answer_to_a_lost_write, call),
                time_out=functools.partial(client.request, call._replace(is_too_slow=True)),
            )
            answer = yield from call_store(faults, attempt)
        else:
            answer = yield from client.request(call)
        if not call.verb.startswith(("append", "queue_p")):
            yield from self._charge_for_polling(call, answer)
        return answer

    def _answer_to_a_lost_write(self, write: StoreCall) -> Blocking[int | None]:
        if write.verb != "add":
            return None
        total = 0
        if (yield from self._client.request(write._replace(verb="check", values=()))):
            total = yield from self._client.request(write._replace(values=(0,)))
        return int(total + write.values[0])

    def _charge_for_polling(self, call: StoreCall, answer: object) -> Blocking[None]:
        """A loop that gets the same answer again and again must cost virtual time."""
        client, question = self._client, (call.handle, call.verb, call.keys, call.values)
        if question in self._answers and self._answers[question] == answer:
            client.polled = call.handle, call.keys
            yield from client.pause(self._backoff.next_cost())
            return
        if len(self._answers) > _MOST_ANSWERS_KEPT:
            self._answers.clear()
        self._answers[question] = answer
        client.activity += 1
        client.polled = None
