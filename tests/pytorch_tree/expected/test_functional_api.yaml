gpus: 4
counts: {passed: 38, skipped: 3, does not apply: 1, fails: 1}
does not apply:
  A functional all-reduce now has a gradient:
    - TestGradCollectives::test_all_reduce
fails:
  Two groups race on one store barrier, which real threads usually survive and dryrank's schedule does not:
    - TestPgTag::test_find_or_create_pg
