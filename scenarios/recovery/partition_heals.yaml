name: A partition heals in time
description: A switch reboots, and a job whose timeout is long enough only pauses.
world: 4
timeout: 10min
time_scale: 0.1
steps:
  - repeat: 10
    steps:
      - compute: 1s
      - all_reduce: {shape: [1024]}
faults:
  - partition: {ranks: 0-1, at: 3500ms, for: 90s}
expect:
  values: {all_reduce: 10}
  time: {min: 99s, max: 100s}
