name: Nobody notices a dead peer
description: Over NVLink no connection closes, so a killed rank costs the others their whole timeout.
world: 4
backend: nccl
timeout: 10min
time_scale: 0.01
steps:
  - all_reduce: {shape: [1024]}
  - compute: 10s
  - all_reduce: {shape: [1024]}
faults:
  - crash: {rank: 1, before: all_reduce, nth: 2}
expect:
  outcome: crash
  culprits: [1]
  ranks:
    0,2-3: {status: failed}
  backends:
    ucc: {ranks: {}}  # on GPUs its wait() raises nothing
