name: A job loses a node, and resumes on fewer ranks
description: >-
  The ranks share one global batch, and the checkpoint holds nothing that belongs to a single rank.
  A sweep of node_loss faults therefore passes, with the same weights on one, two or three ranks.
world: 3
nodes: 1:3
timeout: 10s
max_restarts: 2
env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}
script: elastic.py
faults:
  - node_loss: {node: 1, before: all_reduce, nth: 3}
expect:
  outcome: ok
  restarts: {min: 1}
  ranks:
    all: {stdout: 'of [12] starts at step \d\nweights: 0.735 1.101 0.756$'}
