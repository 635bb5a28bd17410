/* A rank's unfinished sends and receives in a group across hosts. Nothing here waits or locks.
 *
 * A small message travels in its letter, and waits on the receiver's heap if it is early. A large
 * one is offered, and its pieces move once a receive has met the offer. Letters to ranks of the
 * same host take the wire too, so that a receive from any rank has one place to look. */
#ifndef WEFT_P2P_NET_H
#define WEFT_P2P_NET_H

#include "p2p/fragment.h"

typedef struct weft_office {
    weft_depot *depot;
    weft_batch *batches;         /* unfinished, newest first */
    size_t transfers;            /* of those */
    _Atomic size_t asynchronous; /* likewise: the batches that no caller advances */

    weft_transfer *posted, **posted_end;    /* receives without a message */
    struct weft_letter *early, **early_end; /* messages without a receive */
    struct weft_shipment *shipments;        /* transfers under way */
    struct weft_account *accounts;          /* by peer */
} weft_office;

weft_status weft_office_open(weft_office *office, weft_depot *depot);
void weft_office_close(weft_office *office);

/* Starts a batch, or ends it with `status` if that is a failure. */
void weft_office_post(weft_office *office, weft_batch *batch, weft_status status);

/* The depot's `on_letter`. */
void weft_office_take(weft_office *office, const weft_fragment_header *label, const char *payload,
                      size_t bytes);

/* Ends a receive that has no message with this thread's last error. */
void weft_office_cancel(weft_office *office, weft_transfer *receive, weft_status status);

/* An offer that has no receive, or NULL. */
const weft_fragment_header *weft_office_find_offer(const weft_office *office);

/* Once the depot is shut: ends every unfinished batch with this thread's last error. */
void weft_office_fail_all(weft_office *office, weft_status status);

#endif
