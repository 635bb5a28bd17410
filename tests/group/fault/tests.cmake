target_sources(group_fault PRIVATE group/fault/errors.c group/fault/mismatch.c group/fault/plan.c
                                   group/fault/rank.c group/fault/round.c)
if(WEFT_HAS_UCX OR WEFT_SANITIZE MATCHES thread)
  target_compile_definitions(group_fault PRIVATE TEST_HAS_TRANSPORT)
endif()

# In this round a cycle through an asynchronous call stands beside the wait for the stopped rank.
if(WEFT_HAS_UCX AND NOT WEFT_SANITIZE)
  weft_add_test(group_fault_beside_a_cycle COMMAND $<TARGET_FILE:group_fault>
                ENVIRONMENT WEFT_TEST_SEED=88725 WEFT_TEST_ROUNDS=1)
endif()
