#include "monitor/router_report.h"

#include "call/report.h"

static size_t bytes_of(int size)
{
    return sizeof(weft_router_report) + (size_t)size * sizeof(weft_sockaddr);
}

weft_router_report *weft_router_report_create(int rank, int size, const weft_peer_info *infos,
                                              const weft_secret *secret)
{
    weft_router_report *self = weft_report_create(WEFT_ROUTER_REPORT, bytes_of(size));

    if (!self)
        return NULL;
    weft_report_begin(&self->head);
    self->secret = *secret;
    self->rank = rank;
    self->size = size;
    for (int peer = 0; peer < size; peer++)
        self->addresses[peer] = infos[peer].address;
    weft_report_end(&self->head);
    return self;
}

const weft_router_report *weft_router_report_parse(const weft_report *report)
{
    const weft_router_report *self = (const weft_router_report *)report;
    const bool is_sound = report->format == WEFT_REPORT_FORMAT &&
                          report->kind == WEFT_ROUTER_REPORT && report->bytes >= sizeof *self &&
                          self->rank >= 0 && self->rank < self->size &&
                          self->size <= WEFT_MAX_RANKS && report->bytes >= bytes_of(self->size);
    return is_sound ? self : NULL;
}

weft_reports weft_reports_of_owner(uint64_t owner)
{
    weft_reports all = {0};
    size_t kept = 0, at = 0;

    if (weft_reports_read_own(&all) != WEFT_OK)
        all.bytes = 0;
    for (const weft_report *each; (each = weft_reports_at(&all, at));) {
        const weft_group_report *group = weft_group_report_parse(each);
        const size_t bytes = each->bytes;
        if (group && group->owner == owner) {
            memmove(all.data + kept, each, bytes);
            kept += bytes;
        }
        at += bytes;
    }
    all.bytes = kept;
    return all;
}
