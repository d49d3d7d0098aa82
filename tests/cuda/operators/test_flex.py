"""FlexAttention, against the whole score matrix in float64."""

import math
import warnings

import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

from emulator.cuda.operators import tiles
from tests.cuda.operators.references import alone, compare_with_references, random
from tests.running import error_of

LENGTH = 150
BATCH, HEAD = torch.arange(2).view(2, 1, 1, 1), torch.arange(4).view(4, 1, 1)
ROW, COLUMN = torch.arange(LENGTH).view(-1, 1), torch.arange(LENGTH)


def inputs(key_batches=2, key_heads=4, dtype=torch.float32):
    key, value = (random(key_batches, key_heads, LENGTH, 8, dtype=dtype) for _ in range(2))
    return [random(2, 4, LENGTH, 8, dtype=dtype), key, value]


def scores_of(query, key):
    return query @ key.repeat_interleave(4 // key.shape[1], 1).mT / math.sqrt(8)


def weighted(scores, value, is_visible=True):
    weights = torch._safe_softmax(scores.where(torch.as_tensor(is_visible), -math.inf), -1)
    return weights @ value.repeat_interleave(4 // value.shape[1], 1)


def blocks(mask_mod, batches=None, heads=None, size=32):
    return create_block_mask(mask_mod, batches, heads, LENGTH, LENGTH, "cuda", size)


def causal(batch, head, row, column):
    return row >= column


def masked(mask_mod, tensors, is_visible=None, **options):
    is_visible = mask_mod(BATCH, HEAD, ROW, COLUMN) if is_visible is None else is_visible
    mask = blocks(mask_mod, **options)
    return (
        tensors,
        lambda *tensors: torch.compile(flex_attention)(*tensors, block_mask=mask, enable_gqa=True),
        lambda query, key, value: weighted(scores_of(query, key), value, is_visible),
    )


def documents():
    ids = (torch.rand(2, LENGTH) < 0.03).cumsum(1)
    on_gpu = ids.cuda()
    is_visible = (ids[BATCH, ROW] == ids[BATCH, COLUMN]) & (ROW >= COLUMN)

    def mask_mod(batch, head, row, column):
        return (
            batch.new_ones((), dtype=torch.bool)
            & (on_gpu[batch, row] == on_gpu[batch][column])
            & (row >= column)
        )

    return masked(mask_mod, inputs(dtype=torch.bfloat16), is_visible, batches=2)


def learnt_bias():
    mask = blocks(causal)

    def attend(query, key, value, table, gain):
        def score_mod(score, batch, head, row, column):
            score += table[head, ...][(row - column).abs()]
            return torch.tanh(score) * gain.to(score.device)

        return checkpoint(flex_attention, query, key, value, score_mod, mask, use_reentrant=False)

    def reference(query, key, value, table, gain):
        scores = scores_of(query, key) + table[HEAD, (ROW - COLUMN).abs()]
        return weighted(scores.tanh() * gain, value, ROW >= COLUMN)

    return [*inputs(), random(4, LENGTH), torch.tensor(3.0)], attend, reference


def statistics():
    def attend(*tensors):
        output, aux = flex_attention(*tensors, return_aux=AuxRequest(lse=True, max_scores=True))
        return output, aux.lse, aux.max_scores

    def reference(query, key, value):
        scores = scores_of(query, key)
        return weighted(scores, value), scores.logsumexp(-1), scores.amax(-1).detach()

    return inputs(), attend, reference


def listed_blocks():
    """The mask mod is true everywhere, so only skipping blocks gives these values."""
    indices = torch.tensor([[[[2, 0, 0], [1, 0, 0], [0, 0, 0]]]], dtype=torch.int32).cuda()
    counts = torch.tensor([[[2, 1, 0]]], dtype=torch.int32).cuda()
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=50)
    is_visible = torch.tensor([[1, 0, 1], [0, 1, 0], [0, 0, 0]]).bool()[ROW // 50, COLUMN // 50]
    return (
        inputs(),
        lambda *tensors: flex_attention(*tensors, block_mask=mask),
        lambda query, key, value: weighted(scores_of(query, key), value, is_visible),
    )


CASES = {
    "grouped queries": lambda: masked(causal, inputs(key_heads=2), size=128),
    "shared keys": lambda: masked(causal, inputs(key_batches=1), batches=2),
    "a window for each head": lambda: masked(
        lambda batch, head, row, column: (row > column) & (row - column < 20 * head),
        inputs(),
        heads=4,
        size=64,
    ),
    "documents": documents,
    "a learnt bias": learnt_bias,
    "statistics": statistics,
    "listed blocks": listed_blocks,
}


def test_values_and_gradients_are_those_of_the_whole_matrix():
    compare_with_references(CASES)


def test_neither_the_host_nor_the_gpu_holds_the_scores(monkeypatch):
    sizes, real = [], tiles.Attention._inputs

    def inputs_of(attention, tile):
        query, key, *_ = found = real(attention, tile)
        sizes.append(math.prod(query.shape[:3]) * key.shape[2])
        return found

    def program():
        x = torch.ones(1, 8, 2048, 16, device="cuda", requires_grad=True)
        mask = create_block_mask(causal, None, None, 2048, 2048)
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.compile(flex_attention)(x, x, x, block_mask=mask).sum().backward()
        return torch.cuda.max_memory_allocated() / x.nbytes

    monkeypatch.setattr(tiles.Attention, "_inputs", inputs_of)
    assert alone(program) < 8  # the scores are 128 times the query
    scores = 8 * 2048**2
    assert max(sizes) <= scores / 32
    assert sum(sizes) / 2 == scores * 17 / 32


def test_a_mod_that_branches_on_values_is_the_programs_error():
    def program():
        x = torch.ones(1, 1, 8, 16, device="cuda")
        return error_of(flex_attention, x, x, x, lambda score, *_: score if score > 0 else -score)

    assert "data-dependent control flow" in alone(program)
