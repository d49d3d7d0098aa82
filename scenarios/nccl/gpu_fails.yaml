name: A GPU has an uncorrectable error
description: >-
  The error is sticky, so the rank's second try fails too, and its peers wait until their timeout.
world: 4
backends: [nccl]
timeout: 10min
steps:
  - all_reduce: {shape: [1024]}
  - try:
      - all_reduce: {shape: [1024]}
    except:
      - all_reduce: {shape: [1024]}
faults:
  - gpu_error: {rank: 2, before: all_reduce, nth: 2}
expect:
  outcome: crash
  culprits: [2]
  ranks:
    2: {status: failed, error: "^AcceleratorError: CUDA error: uncorrectable ECC"}
