name: A checkpoint that is saved in two parts can tear
description: >-
  This passes as it stands. A kill at the barrier between the parts leaves new weights with old
  momentum, and training ends elsewhere with no error. A sweep of crash faults finds those points.
world: 2
timeout: 10s
max_restarts: 1
script: resumable.py
args: [--in-two-parts]
expect:
  outcome: ok
  ranks:
    all: {stdout: '^weights: 0.9068\d* 1.1560\d* 0.9168\d*$'}
