import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.nn.parallel import DistributedDataParallel

from tests.running import lines, run, values, verdict


def train(model, rank, rate=0.1, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        model(torch.full((2,), rank + 1.0)).sum().backward()
        optimizer.step()


def test_another_learning_rate_on_one_rank_is_drift_at_the_step():
    def program(rank):
        train(DistributedDataParallel(nn.Linear(2, 2)), rank, 0.2 if rank == 2 else 0.1, steps=1)

    result = run(program, 3)
    assert verdict(result) == ("ok", "replica-drift", [])
    assert result.findings[0].culprits == [2]
    assert lines(result.findings[0], 2)[0] == "optimizer.step()"


def test_an_update_by_hand_is_drift_at_the_next_forward():
    def program(rank):
        model = DistributedDataParallel(nn.Linear(2, 2))
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            model.module.bias.data += rank

    assert verdict(run(program))[:2] == ("ok", "replica-drift")


def test_local_sgd_drifts_on_purpose():
    def program(rank):
        model = DistributedDataParallel(nn.Linear(2, 2))
        own = torch.distributed.new_subgroups(1)[0]
        model.register_comm_hook(
            local_sgd.PostLocalSGDState(None, own, 0), local_sgd.post_localSGD_hook
        )
        train(model, rank)
        return model.module.weight.sum().item()

    first, second = values(program)
    assert first != second


def test_loading_other_weights_for_evaluation_is_no_drift():
    def program(rank):
        model = DistributedDataParallel(nn.Linear(2, 2))
        train(model, rank)
        with torch.no_grad():
            model.module.weight.fill_(rank)
            return model(torch.ones(2)).sum().item() - model.module.bias.sum().item()

    assert [round(value, 3) for value in values(program)] == [0, 4]


def test_training_past_the_wrapper_is_drift():
    def program(rank):
        model = DistributedDataParallel(nn.Linear(2, 2))
        train(model.module, rank)

    assert verdict(run(program))[:2] == ("ok", "replica-drift")


def test_two_models_of_one_shape_are_not_compared_with_each_other():
    def program(rank):
        models = [DistributedDataParallel(nn.Linear(2, 2)) for _ in range(2)]
        if rank == 0:
            models[1](torch.ones(2))
        return train(models[0], rank)

    assert values(program) == [None, None]


def test_another_model_on_rank_0_blames_rank_0():
    result = run(lambda rank: DistributedDataParallel(nn.Linear(4, 4 if rank else 5)), 3)
    assert verdict(result) == ("mismatch", "model-mismatch", [0])
