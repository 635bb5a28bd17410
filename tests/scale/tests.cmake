target_sources(scale_ranks PRIVATE scale/collectives.c scale/jobs.c)
# Under the thread sanitizer every test has this transport.
if(NOT WEFT_SANITIZE MATCHES thread)
  target_sources(scale_ranks PRIVATE transport/socket_transport.c)
endif()
# Its ranks would starve those of any test beside it.
set_tests_properties(scale_ranks PROPERTIES RUN_SERIAL ON)
