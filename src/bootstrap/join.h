/* Start-up across hosts. One rank is the hub. Each other proves over TCP that it has the secret,
 * greets it and stays connected, so that its death shows, until the hub answers with everyone's
 * cards or with why not.
 *
 * The hub of a job is the first to write its address into the store, as weft-hub-0. If nobody
 * answers there, the entry is an earlier group's, and the next number serves. The hub of a subgroup
 * is its lowest rank, whose sentinel in the parent tells the way. */
#ifndef WEFT_BOOTSTRAP_JOIN_H
#define WEFT_BOOTSTRAP_JOIN_H

#include "bootstrap/join_request.h"
#include "call/diagnostics.h"
#include "monitor/remote.h"

typedef struct weft_bootstrap {
    weft_group_config config;
    /* A subgroup's. */
    weft_remote_monitor *parent;
    const weft_peer_info *parent_infos;
    weft_router *router;

    weft_peer_info info;
    int listener;          /* -1 if the config's failure is that there is none */
    weft_sockaddr address; /* of the listener */
    uint64_t deadline;

    /* The results. */
    weft_peer_info infos[WEFT_MAX_RANKS];
    uint64_t id;
    weft_secret secret; /* as in weft_backend_instance */
} weft_bootstrap;

weft_status weft_meet_across_hosts(weft_bootstrap *meeting);

/* Reads a hub's entry in the store, which may be any text. */
bool weft_root_entry_parse(const char *entry, uint64_t *number, weft_sockaddr *hub);

/* The rest is between meeting.c and hub.c. */

typedef struct weft_visit {
    weft_join_request request;
    uint64_t hub; /* the number by which it knows the hub, since ports are reused */
    weft_peer_info info;
    int32_t process;
    /* A guest that gives up visits again with these, since only the hub knows who is missing. */
    weft_status gave_up;
    uint64_t timeout_ms;
} weft_visit;

/* The hub answers at once with this, and later with a verdict and, if that is good, the cards. */
typedef struct weft_join_ack {
    uint64_t hub;
    int64_t rank;
} weft_join_ack;

typedef struct weft_join_reply {
    weft_error error;
    uint64_t id;
    weft_secret salt; /* of the group's secret, which so stays unknown to whoever reads the store */
} weft_join_reply;

/* The secret for handshakes with the hub at `address`. */
weft_status weft_root_secret(const weft_bootstrap *meeting, const weft_sockaddr *address,
                             weft_secret *secret);

/* Takes the results from a good verdict. */
weft_status weft_meeting_conclude(weft_bootstrap *meeting, const weft_join_reply *verdict);

static inline weft_rank_names weft_bootstrap_names(const weft_bootstrap *meeting, int speaker)
{
    return (weft_rank_names){speaker, meeting->config.size, meeting->config.job_ranks,
                             meeting->config.start_up};
}

/* Plays the hub with that number. A failure of `watch` ends the meeting for all. */
weft_status weft_root_run(weft_bootstrap *meeting, uint64_t number, weft_status (*watch)(void *),
                          void *context);

#endif
