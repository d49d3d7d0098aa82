# What `make test-torch-suite` must see. docs/torch-suite.md explains it.
torch: "2.13."
world size: 4
tests: 285

failing:
  test_ddp_uneven_inputs:
    reason: about a petaflop of convolutions on 1000 x 1000 images, which takes a CPU hours
    run: false
  test_post_localSGD_optimizer_step_reload:
    reason: a race in the test, where rank 0 removes a checkpoint that the others may not have opened

# In tests that pass.
findings:
  test_ddp_buffer_hook_allreduce_return_future: [output-touched]

# Patterns of torch's messages. The first that matches counts.
reasons to skip:
  disabled in torch: github\.com|flak
  need another world size: world size
  need GPUs: CUDA is not available|need at least
  need torchvision: torchvision
  need INIT_METHOD: requires file://
  for other backends: only|not support|requires backend|tested by|batch send recv

runs:
  gloo without GPUs:
    counts:
      passed: 93
      for other backends: 51
      need GPUs: 101
      need another world size: 23
      disabled in torch: 15
      need torchvision: 1
      need INIT_METHOD: 1
  gloo:
    failing: &failing [test_ddp_uneven_inputs, test_post_localSGD_optimizer_step_reload]
    counts:
      passed: 192
      failed: 2
      for other backends: 51
      need another world size: 23
      disabled in torch: 15
      need torchvision: 1
      need INIT_METHOD: 1
  nccl:
    findings: &on_streams
      test_ddp_buffer_hook_allreduce_return_future: [stream-race]
    failing: *failing
    counts:
      passed: 154
      failed: 2
      for other backends: 109
      need another world size: 6
      disabled in torch: 13
      need torchvision: 1
  ucc:
    findings: *on_streams
    failing: *failing
    counts:
      passed: 145
      failed: 2
      for other backends: 110
      need another world size: 12
      disabled in torch: 15
      need torchvision: 1
