name: A rank is killed between two steps
description: >-
  The kernel's out-of-memory killer takes one rank, and the others log only a lost connection.
world: 4
timeout: 5s
steps:
  - repeat: 5
    steps:
      - compute: 10ms
      - all_reduce: {shape: [1024]}
faults:
  - crash: {rank: 2, before: all_reduce, nth: 3}
expect:
  outcome: crash
  culprits: [2]
  ranks:
    2: {status: killed, counts: {all_reduce: 2}}
    0-1,3: {status: failed, error: Connection (closed|reset)|Broken pipe}
  backends:
    nccl: {ranks: {2: {status: killed}, "0-1,3": {status: failed}}}
    ucc: {ranks: {2: {status: killed}}}
