gpus: 4
counts: {passed: 20, skipped: 1, does not apply: 2}
does not apply:
  The root module now reshards after forward when the program asks for that:
    - TestFullyShardRegisteredParams::test_param_registration_after_forward
    - TestFullyShardGradientAccumulation::test_gradient_accumulation
