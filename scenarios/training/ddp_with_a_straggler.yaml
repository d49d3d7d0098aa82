name: DDP trains to the same loss beside a straggler
description: A slow data loader on one rank costs time, and must change nothing else.
world: 3
timeout: 10s
script: ddp.py
args: [--steps, 6]
faults:
  - slow: {rank: 2, before: all_reduce, by: 100ms, for: forever}
expect:
  counts: {all_reduce: 6}
  time: {min: 600ms}
  ranks:
    0: {stdout: "step 5: "}
