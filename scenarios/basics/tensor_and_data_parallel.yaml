name: Two kinds of subgroup overlap their work
description: >-
  A job with a 2-D mesh reduces in the wrong group if ranks build their groups differently.
world: 4
timeout: 10s
groups: {tp0: [0, 1], tp1: [2, 3], dp0: [0, 2], dp1: [1, 3]}
steps:
  - all_reduce: {group: dp0, async_op: true, as: gradient}
  - all_reduce: {group: dp1, async_op: true, as: gradient}
  - all_reduce: {group: tp0, as: activation}
  - all_reduce: {group: tp1, as: activation}
  - wait: gradient
expect:
  ranks:
    0: {values: {gradient: 4, activation: 3}}
    3: {values: {gradient: 6, activation: 7}}
