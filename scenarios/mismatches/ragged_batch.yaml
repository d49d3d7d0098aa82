name: One rank's tensor is larger
description: >-
  The last batch is not padded, and a rank that is sent too much aborts with no Python error.
world: 3
timeout: 2s
steps:
  - gather: {shape: [16, 4], dst: 0}
faults:
  - wrong_shape: {rank: 2, before: gather, shape: [20, 4]}
expect:
  outcome: mismatch
  culprits: [2]
  ranks:
    0: {status: failed, error: SIGABRT}
  backends:
    ucc: {ranks: {}}  # it logs that a message was truncated, and may or may not raise
