"""A module as programs have them, whose state the tests change."""

import abc
import argparse
import dataclasses
import enum
import functools
import logging
import queue
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import torch

OUT = "real"
SETTINGS = {"bucket": "real", "layers": [1, 2]}
LOG, LOCK, QUEUE, POOL = logging.getLogger(), threading.Lock(), queue.Queue(), ThreadPoolExecutor()
DATABASE = sqlite3.connect(":memory:")
MODEL, HEAD = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
HEAD.weight = MODEL.weight


class Mode(enum.Enum):
    REAL, DRY = 1, 2


class Base(abc.ABC):
    @abc.abstractmethod
    def put(self): ...


@dataclasses.dataclass
class Client(Base):
    mode: Mode = Mode.REAL
    lock: object = dataclasses.field(default_factory=threading.Lock)
    retries = 3

    def put(self):
        return "real"

    @property
    def is_dry(self):
        return self.mode is Mode.DRY


class Locked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


CLIENT, LOCKED, PARSER, UNSET = Client(), Locked(), argparse.ArgumentParser(), object()


def upload():
    return "real"


@functools.cache
@torch.no_grad()
def uses_the_rest(option=UNSET):
    assert option is UNSET
    with LOCK, CLIENT.lock, LOCKED.lock:
        sleep(3600)
        QUEUE.put(POOL.submit(int, "1").result())
    return QUEUE.get(), HEAD.weight is MODEL.weight, vars(PARSER.parse_args([]))
