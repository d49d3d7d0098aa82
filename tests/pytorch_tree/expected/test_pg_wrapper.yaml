gpus: 4
counts: {passed: 17}
findings:
  # These start 500 all-reduces on one tensor before they wait for any.
  ProcessGroupGlooWrapperTest::test_collectives_op_mismatch*: [missing-wait]
