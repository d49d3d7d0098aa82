name: A watchdog thread aborts the group, and the survivors build another
description: >-
  On NCCL nobody notices a dead rank, so a thread aborts the call that waits for it, and the same
  processes go on. A sweep of crash faults fails where a rank dies before a group has connected: an
  abort ends calls in flight, but does not free a rank that is still connecting.
world: 3
backends: [nccl]
timeout: 1min
teardown: false
env: {TORCH_NCCL_ASYNC_ERROR_HANDLING: 0}
script: watchdog_thread.py
faults:
  - crash: {rank: 2, before: all_reduce, nth: 3}
expect:
  outcome: ok
  ranks:
    all: {status: [finished, killed]}  # each rank checks its own totals
