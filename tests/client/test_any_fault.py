"""A correct program with one fault: only that fault's rank may be blamed."""

from hypothesis import given, settings
from hypothesis import strategies as st

import dryrank

STEPS = st.sampled_from(
    [
        *([name] for name in ("all_reduce", "broadcast", "all_gather", "gather", "scatter")),
        *([name] for name in ("reduce", "reduce_scatter", "all_to_all_single", "barrier")),
        [{"all_reduce": {"group": "odd"}}, {"all_reduce": {"group": "even"}}],
        [{"isend": {"dst": "next"}}, {"recv": {"src": "previous"}}, "wait"],
        [{"all_reduce": {"async_op": True}}, {"compute": "1s"}, "wait"],
    ]
)
FAULTS = st.sampled_from(
    [
        ("crash", {}, "crash"),
        ("raise", {}, "crash"),
        ("stall", {}, "hang"),
        ("stall", {"for": "10min"}, "timeout"),
        ("slow", {"by": "10min"}, "timeout"),
        ("partition", {}, "hang"),
        ("partition", {"for": "10min"}, "timeout"),
        ("partition", {"for": "1s"}, "ok"),
        ("delay", {"by": "1s"}, "ok"),
    ]
)
PHASES = st.sampled_from(["before", "during", "after"])


@settings(max_examples=120)
@given(
    st.lists(STEPS, min_size=2, max_size=4), FAULTS, st.integers(0, 3), PHASES, st.integers(0, 9)
)
def test_the_first_cause_is_the_fault(steps, fault, rank, phase, seed):
    kind, options, outcome = fault
    result = dryrank.run(
        {
            "world": 4,
            "timeout": "1min",
            "groups": {"even": [0, 2], "odd": [1, 3]},
            "steps": [*(step for several in steps for step in several), "all_reduce"],
            "faults": [{kind: {"rank": rank, phase: "any", "nth": 1 + seed % 2, **options}}],
        },
        seed=seed,
    )
    assert result.faults[0].fired
    assert (result.outcome, result.culprits) == (outcome, [rank] * (outcome != "ok")), str(result)
