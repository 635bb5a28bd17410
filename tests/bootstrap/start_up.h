/* The cases that start-up on one host (local_test.c) shares with that across hosts (tcp_test.c).
 * The parameter names the rank that arrives first. */
#ifndef WEFT_BOOTSTRAP_START_UP_H
#define WEFT_BOOTSTRAP_START_UP_H

#include "bootstrap/join_request.h"
#include "support/harness.h"

/* Each program defines this: on any other rank it returns once the first one listens. */
void await_first_rank(const weft_test *t);

/* And this: it sends the root a request with the group's key, and returns the reply's error. */
weft_status send_join_request(const weft_test *t, weft_join_request *request);

/* Waits for the first rank, and then creates the test's group. */
weft_status create_after_first_rank(weft_test *t);

/* Lowers the limit so that at most `count` more can be opened. */
void leave_descriptors(uint64_t count);

/* Both of two ranks call it before start-up. */
void interrupt_rank_1_after_arrival(const weft_test *t);

void a_rank_never_starts(weft_test *t);
void two_claim_one_rank(weft_test *t);
void a_rank_dies_while_others_are_to_come(weft_test *t);
void versions_differ(weft_test *t);
void protocols_differ(weft_test *t);

/* Here the parameter names the rank that dies. */
void a_subgroups_member_is_already_dead(weft_test *t);

#endif
