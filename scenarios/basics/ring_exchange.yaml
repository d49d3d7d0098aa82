name: Neighbours exchange a message in one batch
description: Pipeline stages hang when each sends before it receives; a batch is the cure.
world: 4
timeout: 10s
steps:
  - batch_isend_irecv:
      - isend: {dst: next, shape: [256], value: rank}
      - irecv: {src: previous, shape: [256], as: received}
  - wait: {}
expect:
  counts: {send: 1, recv: 1}
  ranks:
    0: {values: {received: 3}}
    1: {values: {received: 0}}
