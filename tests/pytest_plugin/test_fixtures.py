"""Where a marked test's fixtures run, and what its ranks share."""

import os
import sys
import threading
import types
import unittest
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.sessions import each_host

pytestmark = pytest.mark.ranks(3, backend="gloo")
on_threads = pytest.mark.ranks(isolation="thread")

SETTINGS = types.SimpleNamespace(mode="plain", table={"size": 0})


@pytest.fixture
def journal(tmp_path):
    """Notes events, and in the end holds them to what the test has noted as `expected`."""

    def note(*words):
        with open(tmp_path / "journal", "a") as file:
            print(*words, file=file)

    yield note
    lines = (tmp_path / "journal").read_text().splitlines()
    assert lines.count("shared") == 1
    for rank in "012":
        events = [line[2:] for line in lines if line.startswith(rank)]
        assert events == ["group", "shard", "body", "shard ends", "finalizer", "group ends"]


@pytest.fixture
def shared(journal, world_size):
    journal("shared")
    return world_size


@pytest.fixture
def group(rank, journal):
    journal(rank, "group")
    yield dist.new_group()
    journal(rank, "group ends")


@pytest.fixture(params=[10])
def shard(group, shared, journal, request):
    journal(group.rank(), "shard")
    request.addfinalizer(lambda: journal(group.rank(), "finalizer"))  # noqa: PT021
    yield request.param * group.rank() + shared
    dist.barrier(group)
    journal(group.rank(), "shard ends")


@each_host
def test_fixtures_that_depend_on_the_rank_run_in_it(rank, shard, journal, host):
    journal(rank, "body")
    assert shard == 10 * rank + 3


@pytest.fixture
def endings(tmp_path):
    yield tmp_path
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2"]


@pytest.fixture
def ending(rank, endings):
    yield
    (endings / str(rank)).touch()


@each_host
@pytest.mark.ranks(faults={"crash": {"rank": 1, "before": "barrier"}}, expect="crash")
def test_only_a_rank_that_is_killed_has_no_teardown(ending, host):
    dist.barrier()


@pytest.fixture(scope="module")
def base():
    return 100


class TestOverriding:
    @pytest.fixture
    def base(self, base, rank):
        self.seen = rank
        return base + rank

    @pytest.fixture(scope="class")
    @classmethod
    def world_size(cls):
        return 8

    @pytest.fixture
    def doubled(self, world_size):
        return 2 * world_size

    def test_a_ranks_fixture_gets_the_one_that_it_overrides(self, rank, base):
        dist.barrier()
        assert (base, self.seen) == (100 + rank, rank)

    def test_the_marker_outranks_a_projects_world_size(self, world_size, doubled):
        assert (world_size, doubled) == (3, 6)

    def test_a_fixture_can_be_asked_for_on_the_way(self, rank, request):
        assert request.getfixturevalue("base") == 100 + rank
        assert request.node.name == "test_a_fixture_can_be_asked_for_on_the_way"


@pytest.fixture(scope="module")
def training():
    model = torch.nn.Linear(1, 1, bias=False).apply(lambda it: torch.nn.init.ones_(it.weight))
    kit = {"model": model, "lock": threading.Lock(), "notes": [], "array": np.zeros(1)}
    yield kit
    assert (model.weight.item(), kit["array"][0], sorted(kit["notes"])) == (1, 0, [0, 1, 2])


@pytest.fixture
def optimizer(training):
    return torch.optim.SGD(training["model"].parameters(), lr=1)


@pytest.mark.parametrize("total", [torch.ones(1)])
@on_threads
def test_each_rank_has_its_own_tensors_and_shares_the_rest(rank, training, optimizer, total):
    training["model"](torch.tensor([rank + 1.0])).backward()
    optimizer.step()
    training["array"] += rank
    training["notes"].append(rank)
    dist.all_reduce(total)
    assert (training["model"].weight.item(), training["array"][0], total) == (-rank, rank, 3)


class Trainer:
    def __init__(self):
        self.weights, self.history, self.lock = torch.ones(1), {"losses": []}, threading.Lock()
        self.log = {"best": torch.ones(1), "steps": []}


@each_host
@pytest.mark.parametrize("trainer", [Trainer()])
def test_an_object_that_holds_tensors_is_copied_whole(rank, trainer, host):
    with trainer.lock:
        trainer.history["losses"].append(rank)
        trainer.log["steps"].append(rank)
    dist.all_reduce(trainer.weights)
    assert trainer.log["steps"] == [rank]
    assert (trainer.history, trainer.weights) == ({"losses": [rank]}, 3)


@each_host
class TestSelf:
    of_the_class = torch.ones(1)

    def setup_method(self):
        self.of_the_test = torch.ones(1)

    def test_each_rank_has_its_own(self, rank, host):
        self.rank = rank
        dist.all_reduce(self.of_the_class)
        dist.all_reduce(self.of_the_test)
        assert (self.rank, self.of_the_class, self.of_the_test) == (rank, 3, 3)
        assert TestSelf.of_the_class == {"thread": 1, "process": 3}[host]


@on_threads
class TestACase(unittest.TestCase):
    cleaned = None

    @classmethod
    def setUpClass(cls):
        cls.cleaned = []

    @classmethod
    def tearDownClass(cls):
        assert sorted(cls.cleaned) == [0, 1, 2]

    def setUp(self):
        self.own = torch.tensor([dist.get_rank()])
        self.addCleanup(self.cleaned.append, dist.get_rank())

    def test_set_up_runs_in_each_rank(self):
        dist.all_reduce(self.own)
        assert self.own == 3


@pytest.fixture
def nothing_leaks():
    before = os.getcwd(), dict(vars(SETTINGS)), dict(SETTINGS.table), list(warnings.filters)
    yield
    assert (os.getcwd(), vars(SETTINGS), SETTINGS.table, warnings.filters) == before


@each_host
@pytest.mark.usefixtures("nothing_leaks")
@pytest.mark.ranks(faults={"crash": {"rank": 2, "before": "barrier", "nth": 2}}, expect="crash")
def test_monkeypatch_acts_on_one_rank_even_if_that_is_killed(rank, monkeypatch, tmp_path, host):
    if rank:
        monkeypatch.setattr(SETTINGS, "mode", rank)
        monkeypatch.setattr(SETTINGS, "new", rank, raising=False)
        monkeypatch.setitem(SETTINGS.table, "size", rank)
        monkeypatch.setenv("CHOSEN", str(rank))
        monkeypatch.chdir(tmp_path)
    dist.barrier()
    assert (SETTINGS.mode, getattr(SETTINGS, "new", 0)) == (rank or "plain", rank)
    assert SETTINGS.table["size"] == int(os.environ.get("CHOSEN", 0)) == rank
    assert (os.getcwd() == str(tmp_path)) == bool(rank)
    dist.barrier()


@pytest.fixture
def set_mode(nothing_leaks, monkeypatch):
    monkeypatch.setattr(SETTINGS, "mode", "for all")
    yield lambda mode: monkeypatch.setattr(SETTINGS, "mode", mode)
    monkeypatch.undo()


@each_host
def test_a_shared_fixtures_monkeypatch_reaches_all_ranks(rank, set_mode, host):
    if rank == 0:
        set_mode("first")
    dist.barrier()
    assert SETTINGS.mode == ("for all" if rank else "first")


@each_host
@pytest.mark.usefixtures("nothing_leaks")
@mock.patch.dict(os.environ, CHOSEN="yes")
@mock.patch.dict(SETTINGS.table, size=-1)
def test_mock_acts_on_one_rank(rank, host):
    SETTINGS.table["size"] = rank
    mock.patch.object(SETTINGS, "mode", rank).start()
    dist.barrier()
    if rank == 0:
        mock.patch.stopall()
    dist.barrier()
    assert (SETTINGS.mode, SETTINGS.table["size"]) == (rank or "plain", rank)
    assert (os.environ["RANK"], os.environ["CHOSEN"]) == (str(rank), "yes")


@each_host
def test_capsys_reads_one_ranks_output(rank, capsys, host):
    print("out", rank)
    dist.barrier()
    print("err", rank, file=sys.stderr)
    assert capsys.readouterr() == (f"out {rank}\n", f"err {rank}\n")
    assert capsys.readouterr().out == ""


@each_host
def test_capfd_reads_one_ranks_output(rank, capfd, host):
    os.write(1, b"%d" % rank)
    dist.barrier()
    print("!")
    assert capfd.readouterr().out == f"{rank}!\n"


@each_host
@pytest.mark.usefixtures("nothing_leaks")
def test_warnings_are_recorded_for_one_rank(rank, recwarn, host):
    with pytest.warns(UserWarning, match="the same") as inner:  # noqa: PT031
        dist.barrier()
        warnings.warn("the same", stacklevel=1)
    warnings.warn(f"of {rank}", stacklevel=1)
    dist.barrier()
    assert (len(inner), [str(it.message) for it in recwarn]) == (1, [f"of {rank}"])


@pytest.fixture
def drawn_after_seeding():
    torch.manual_seed(7)
    return torch.rand(1).item(), np.random.rand()


@each_host
def test_a_fixtures_seed_holds_in_each_rank(host, drawn_after_seeding):
    expected = torch.rand(2, generator=torch.Generator().manual_seed(7)).tolist()
    assert [drawn_after_seeding[0], torch.rand(1).item()] == expected
    dist.all_gather_object(unseeded := [None] * 3, np.random.rand())
    assert len(set(unseeded)) == 3


@pytest.fixture
def properties_of_all_ranks(request):
    yield
    assert sorted(request.node.user_properties) == [("loss", 0.0), ("loss", 0.5), ("loss", 1.0)]


@each_host
@pytest.mark.usefixtures("properties_of_all_ranks")
def test_a_recorded_property_reaches_the_report(rank, record_property, host):
    record_property("loss", rank / 2)


@each_host
def test_a_tmp_path_that_is_asked_for_on_the_way_is_one_folder(request, host):
    dist.all_gather_object(folders := [None] * 3, request.getfixturevalue("tmp_path"))
    assert len(set(folders)) == 1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    (file := tmp_path_factory.getbasetemp() / f"wide {os.getpid()}").touch()
    yield
    file.unlink()


@pytest.fixture
def nothing_wide_is_left(tmp_path):
    yield
    assert not list(tmp_path.parent.glob("wide *"))


@pytest.mark.usefixtures("nothing_wide_is_left")
def test_a_wide_fixture_that_a_process_asks_for_on_the_way_is_torn_down(request):
    request.getfixturevalue("wide")
