name: A second rank is killed while the job recovers
description: The restart itself fails, as DDP sends out the weights, and it takes another.
world: 2
timeout: 10s
max_restarts: 3
script: resumable.py
faults:
  - crash: {rank: 1, before: all_reduce, nth: 3}
  - crash: {rank: 0, before: broadcast, attempt: 1}
expect:
  outcome: ok
  restarts: 2
  ranks:
    all: {stdout: 'starts at step 2\nweights: 0.9068\d* 1.1560\d* 0.9168\d*$'}
