target_sources(group_fault PRIVATE group/fault/errors.c group/fault/mismatch.c group/fault/plan.c
                                   group/fault/rank.c group/fault/round.c)
if(WEFT_HAS_UCX OR WEFT_SANITIZE MATCHES thread)
  target_compile_definitions(group_fault PRIVATE TEST_HAS_TRANSPORT)
endif()
