gpus: 4
left out:
  It looks up a host that is not loopback:
    - RendezvousTCPTest::test_dns_timeout
