name: DDP training is killed, and resumes from its checkpoint
description: Wherever the kill falls, the weights at the end are those of an undisturbed run.
world: 2
timeout: 10s
max_restarts: 3
script: resumable.py
faults:
  - crash: {rank: 1, before: all_reduce, nth: 4}
expect:
  outcome: ok
  restarts: {min: 1}
  ranks:
    all: {stdout: '^weights: 0.9068\d* 1.1560\d* 0.9168\d*$'}
