/* What a rank says of itself at start-up, on one host or across many, and whether it may stay. */
#ifndef WEFT_BOOTSTRAP_JOIN_REQUEST_H
#define WEFT_BOOTSTRAP_JOIN_REQUEST_H

#include "bootstrap/config.h"

/* How long a rank that cannot join looks for someone to tell. */
enum { WEFT_REPORT_MS = 500 };

/* The secret and the version must stay first, for any other version to be told apart. */
typedef struct weft_join_request {
    weft_secret secret; /* on a Unix socket. Over TCP it is zero, and a handshake comes first */
    char version[32];
    char backend[8];
    int32_t rank, size;
    uint64_t order;
    uint64_t thread;
    weft_error failure;
} weft_join_request;

weft_join_request weft_join_request_make(const weft_group_config *config);

/* Ends the texts of a greeting that has been received. */
void weft_join_request_terminate(weft_join_request *request);

/* What the first rank to arrive knows of the later ones. */
typedef struct weft_joiner_list {
    int claims[WEFT_MAX_RANKS];       /* the process that has come as each rank; 0: none */
    uint64_t callers[WEFT_MAX_RANKS]; /* each thread that has greeted */
    int caller_count;
    uint64_t linger_until;
} weft_joiner_list;

/* Notes the caller, and says whether it has greeted before. */
bool weft_joiner_is_back(weft_joiner_list *list, uint64_t caller);

/* Notes the claim of `process`, and fails if the group cannot form with it. */
weft_status weft_join_request_check(weft_joiner_list *list, const weft_group_config *config,
                                    const weft_join_request *request, int process);

/* After a failure the first rank stays to tell those still to come. Says whether that is over. */
bool weft_guests_are_told(weft_joiner_list *list, const weft_group_config *config,
                          weft_status cause);

#endif
