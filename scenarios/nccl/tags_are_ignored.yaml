name: Receives in another order than the sends
description: Gloo pairs these by their tags. NCCL pairs them in order, and swaps keys and values.
world: 2
backends: [nccl]
timeout: 30s
steps:
  - isend: {dst: 1, tag: 1, value: 3, ranks: 0}
  - isend: {dst: 1, tag: 2, value: 7, ranks: 0}
  - irecv: {src: 0, tag: 2, as: values, ranks: 1}
  - irecv: {src: 0, tag: 1, as: keys, ranks: 1}
  - wait: {}
expect:
  ranks:
    1: {values: {keys: 7, values: 3}}
