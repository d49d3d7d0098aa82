name: A crash cuts an asynchronous checkpoint short
description: >-
  Rank 1 dies while its thread saves step 2, which leaves shards but no .metadata. A sweep of crash
  faults passes, because the job resumes only from a folder that has that file. With the argument
  --any-folder it takes the newest folder, and a crash in the middle of a save ends it for good.
world: 2
backends: [gloo, nccl]  # UCC lacks the all-gather that DTensor uses
timeout: 10s
max_restarts: 2
script: async_saving.py
faults:
  # Each save gathers twice: first the ranks' plans, and then what they have written.
  - crash: {rank: 1, before: gather, nth: 4}
expect:
  outcome: ok
  restarts: {min: 1}
  ranks:
    all: {stdout: '^weights: 132.0 132.0 264.0 264.0$'}
