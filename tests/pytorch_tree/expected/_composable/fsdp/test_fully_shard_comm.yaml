gpus: 4
counts: {passed: 7, does not apply: 8}
does not apply:
  FSDP2's private foreach_all_gather and foreach_reduce now take other arguments:
    - TestFullyShardCollectiveOps::*
  The root module now reshards after forward when the program asks for that:
    - TestFullyShardCommunication::test_fully_shard_communication_count
    - TestFullyShardPrefetch::test_fully_shard_backward_prefetch
    - TestFullyShardPrefetch::test_set_modules_to_*_prefetch
  FSDP2 now raises for a tied weight that is in two groups:
    - TestFullyShardPrefetch::test_fully_shard_multi_module_backward_prefetch
