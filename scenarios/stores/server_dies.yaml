name: The store dies under a running job
description: Training goes on without the launcher's store, until the next checkpoint needs it.
world: 3
timeout: 5s
steps:
  - all_reduce: {}
  - barrier: {}
  - all_reduce: {}
  - store_add: {key: checkpoints}
faults:
  - store_crash: {rank: 0, before: barrier}
expect:
  outcome: crash
  findings: [store-lost]
  counts: {all_reduce: 2}
  ranks:
    all: {status: failed, error: DistNetworkError}
