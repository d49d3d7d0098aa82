name: Every collective gives the right values
description: A new cluster or image can connect and still reduce wrongly, so check the values first.
world: 4
timeout: 10s
steps:
  - all_reduce: {shape: [64], as: sum}
  - all_reduce: {shape: [64], op: max, dtype: int64, as: max}
  - reduce: {dst: 2}
  - broadcast: {src: 3}
  - all_gather: {}
  - all_gather_into_tensor: {}
  - gather: {dst: 1}
  - scatter: {src: 0}
  - reduce_scatter: {}
  - reduce_scatter_tensor: {}
  - all_to_all_single: {}
  - all_gather_object: {}
  - barrier: {}
expect:
  values:
    sum: 10
    max: 4
    broadcast: 4
    all_gather: [[1], [2], [3], [4]]
    all_gather_into_tensor: [1, 2, 3, 4]
    all_gather_object: [1, 2, 3, 4]
  ranks:
    1:
      values:
        gather: [[1], [2], [3], [4]]
        scatter: 11
        reduce_scatter: 50
        reduce_scatter_tensor: 50
        all_to_all_single: [11, 12, 13, 14]
    2: {values: {reduce: 10}}
