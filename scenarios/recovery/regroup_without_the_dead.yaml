name: The survivors form a new group
description: Fault-tolerant training drops a dead replica and carries on with the rest.
world: 4
backends: [gloo]  # on GPUs a dead peer raises nothing that could be caught
timeout: 5s
steps:
  - try:
      - repeat: 3
        steps:
          - all_reduce: {as: before}
    except:
      - destroy_process_group: {}
      - init_process_group: {ranks: [0, 1, 3]}
  - all_reduce: {as: after}
faults:
  - crash: {rank: 2, before: all_reduce, nth: 2}
expect:
  outcome: ok
  ranks:
    0-1,3: {values: {before: 10, after: 7}}
    2: {status: killed}
