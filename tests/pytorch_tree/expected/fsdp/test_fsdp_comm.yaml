gpus: 4
counts: {passed: 10}
findings:
  # FSDP zeroes an old gradient on a stream that nothing waits for, and then frees it.
  TestExplicitUnshardCUDA::test_unshard_async_use_orig_params_True_cuda: [stream-race]
