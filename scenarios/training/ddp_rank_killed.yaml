name: A rank is killed in DDP's backward pass
description: The ranks that report the error in their logs are not the one that died.
world: 3
timeout: 10s
script: ddp.py
args: [--steps, 6]
faults:
  - crash: {rank: 1, before: all_reduce, nth: 4}
expect:
  outcome: crash
  culprits: [1]
  ranks:
    0: {stdout: "step 2: "}
