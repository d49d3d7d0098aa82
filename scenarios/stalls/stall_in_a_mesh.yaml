name: One stalled rank stops a whole mesh
description: >-
  Where a job is parallel in three ways, most ranks time out in a group that is sound.
mesh: {pipeline: 2, data: 2, tensor: 2}
timeout: 5s
steps:
  - repeat: 3
    steps:
      - recv: {group: pipeline, src: previous, ranks: {pipeline: not first}}
      - compute: 20ms
      - all_reduce: {group: tensor}
      - send: {group: pipeline, dst: next, ranks: {pipeline: not last}}
      - all_reduce: {group: data}
faults:
  - stall: {rank: {pipeline: first, data: 1, tensor: 1}, before: all_reduce, group: tensor, nth: 2}
expect:
  outcome: hang
  culprits: {pipeline: first, data: 1, tensor: 1}
  ranks:
    pipeline=last: {status: failed}
  backends:
    ucc: {ranks: {}}  # on GPUs its wait() raises nothing
