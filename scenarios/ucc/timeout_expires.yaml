name: A timeout that the program can catch
description: UCC has no watchdog. Ranks that wait for a stalled peer get an ordinary exception.
world: 3
backends: [ucc]
timeout: 30min
time_scale: 0.002
env: {TORCH_UCC_BLOCKING_WAIT: all}
steps:
  - all_reduce: {shape: [1024]}
  - all_reduce: {shape: [1024]}
faults:
  - stall: {rank: 1, before: all_reduce, nth: 2}
expect:
  outcome: hang
  culprits: [1]
  ranks:
    0,2: {status: failed, error: Timeout expired}
