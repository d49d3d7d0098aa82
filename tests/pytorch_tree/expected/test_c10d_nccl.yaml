gpus: 8
counts: {passed: 192, fails: 3, does not apply: 12, left out: 1, skipped: 12}
findings:
  DistributedDataParallelTest::test_param_layout_mismatch_error: [never-received]
left out:
  It all-reduces 200 GB on each rank and holds 8 GB, which is too much for a CPU:
    - CommTest::test_unwaited
does not apply:
  The Flight Recorder's format is now 2.10, and the test wants 2.4:
    - NCCLTraceTest::test_short_*
  NCCL now reduces float8_e4m3fn, and the test wants an error:
    - CommTest::test_*_float8_errors
  barrier now ignores device_ids that are not a list, and the test wants an error:
    - CommTest::test_nccl_barrier_device_ids_function_argument
fails:
  torch's own all-reduce within a node is not emulated, so its counter is refused:
    - CommTest::test_intra_node_comm_all_reduce
  The test reads the NCCL library's debug log, which is not imitated:
    - CommTest::test_pass_nccl_options_config
  A dump cannot be asked for through a named pipe:
    - NCCLTraceTest::test_dump_pipe
