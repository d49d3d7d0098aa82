name: A preempted job saves a checkpoint before it goes
description: >-
  One rank gets SIGTERM. Its handler only takes note, and the ranks vote at each step, so all save
  and leave together. A sweep of preempt faults passes, because no step is ever done twice. With
  --tell-nobody the rank leaves alone, nothing is saved, and the run fails.
world: 2
timeout: 10s
max_restarts: 2
script: preemptible.py
faults:
  - preempt: {rank: 1, after: all_reduce, nth: 3, grace: 20s}
expect:
  outcome: ok
  ranks:
    all: {stdout: '\Astep 0\nstep 1\nstep 2\nstep 3\nweights: 0.5225\d* 0.8031\d* 0.3380\d*$'}
