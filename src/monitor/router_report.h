/* How `weft status` reaches a job's other hosts. Each router reports its peers' addresses and the
 * job's secret, and answers WEFT_MSG_REPORT with the reports of its rank's groups. */
#ifndef WEFT_MONITOR_ROUTER_REPORT_H
#define WEFT_MONITOR_ROUTER_REPORT_H

#include "base/secret.h"
#include "call/report_file.h"
#include "net/topology.h"

typedef struct weft_router_report {
    weft_report head;
    weft_secret secret;
    uint64_t group; /* the id of the group whose ranks the peers are */
    int32_t rank, size;
    weft_sockaddr addresses[]; /* by peer */
} weft_router_report;

/* NULL without memory. */
weft_router_report *weft_router_report_create(int rank, int size, const weft_peer_info *infos,
                                              const weft_secret *secret);

/* A copy from another process as a router's report, or NULL if it is none or is malformed. */
const weft_router_report *weft_router_report_parse(const weft_report *report);

/* Copies the reports of this process's groups that have `owner`. Without memory it copies none. */
weft_reports weft_reports_of_owner(uint64_t owner);

#endif
