gpus: 4
counts: {passed: 85, does not apply: 2, left out: 1}
left out:
  It looks up a host that is not loopback:
    - RendezvousTCPTest::test_dns_timeout
does not apply:
  The libuv server now takes a listening socket:
    - LibUvTCPStoreTest::test_take_over_listen_socket
  A store written in Python now needs a clone method:
    - PythonStoreTest::test_set_get
