#include "call/report.h"

#include "base/clock.h"

#include <stdio.h>
#include <unistd.h>

static size_t bytes_of(int size, int stride)
{
    return sizeof(weft_group_report) + WEFT_WAIT_KINDS * weft_rank_words(size) * sizeof(uint64_t) +
           (stride != 0 ? 0 : (size_t)size * sizeof(int32_t));
}

/* Most groups' ranks are evenly spaced, which keeps a report's size from growing with them. */
static int stride_of(const int *job_ranks, int size)
{
    const int stride = size > 1 ? job_ranks[1] - job_ranks[0] : 1;

    for (int rank = 2; rank < size; rank++)
        if (job_ranks[rank] - job_ranks[rank - 1] != stride)
            return 0;
    return stride;
}

weft_group_report *weft_group_report_create(int rank, int size, const int *job_ranks)
{
    const int stride = stride_of(job_ranks, size);
    weft_group_report *self = weft_report_create(WEFT_GROUP_REPORT, bytes_of(size, stride));

    if (!self)
        return NULL;
    self->rank = rank;
    self->size = size;
    self->pid = getpid();
    self->first = job_ranks[0];
    self->stride = stride;
    gethostname(self->host, sizeof self->host - 1);
    if (stride == 0)
        memcpy(self->words + WEFT_WAIT_KINDS * weft_rank_words(size), job_ranks,
               (size_t)size * sizeof *job_ranks);
    return self;
}

const weft_group_report *weft_group_report_parse(const weft_report *report)
{
    const weft_group_report *self = (const weft_group_report *)report;

    if (report->format != WEFT_REPORT_FORMAT || report->kind != WEFT_GROUP_REPORT ||
        report->bytes < sizeof *self || self->size > WEFT_MAX_RANKS || self->rank < 0 ||
        self->rank >= self->size || report->bytes < bytes_of(self->size, self->stride))
        return NULL;
    const int64_t last = self->first + (int64_t)self->stride * (self->size - 1);
    const bool is_sound = self->first >= 0 && last >= 0 && last <= INT32_MAX &&
                          self->host[sizeof self->host - 1] == '\0' &&
                          self->failure[sizeof self->failure - 1] == '\0';
    return is_sound ? self : NULL;
}

void weft_group_report_identify(weft_group_report *self, uint64_t group, uint64_t owner)
{
    weft_report_begin(&self->head);
    self->group = group;
    self->owner = owner;
    weft_report_end(&self->head);
}

void weft_group_report_open(weft_group_report *self, uint64_t group, uint64_t owner,
                            bool spans_hosts)
{
    weft_report_begin(&self->head);
    self->group = group;
    self->owner = owner;
    self->is_open = true;
    self->spans_hosts = spans_hosts;
    weft_report_end(&self->head);
}

static void set_awaited(weft_group_report *self, weft_wait_kind kind, const weft_rank_set *awaited)
{
    const size_t words = weft_rank_words(self->size);

    for (size_t i = 0; kind < WEFT_WAIT_KINDS && i < words; i++)
        self->words[kind * words + i] = awaited ? awaited->words[i] : 0;
}

void weft_group_report_wait(weft_group_report *self, weft_wait_kind kind, weft_hop hop)
{
    weft_reported_wait *wait = &self->waits[kind];
    const uint64_t now = weft_monotonic();

    weft_report_begin(&self->head);
    if (wait->since == 0 || wait->hop.kind != hop.kind || wait->hop.number != hop.number) {
        *wait = (weft_reported_wait){.since = now - WEFT_CLOCK_PERIOD, .stopped = -1};
        set_awaited(self, kind, NULL);
    }
    wait->hop = hop;
    wait->renewed_at = now;
    weft_report_end(&self->head);
}

void weft_group_report_awaited(weft_group_report *self, weft_wait_kind kind,
                               const weft_rank_set *awaited, int stopped)
{
    weft_report_begin(&self->head);
    set_awaited(self, kind, awaited);
    self->waits[kind].stopped = stopped;
    weft_report_end(&self->head);
}

void weft_group_report_end_wait(weft_group_report *self, weft_wait_kind kind)
{
    weft_report_begin(&self->head);
    self->waits[kind].since = 0;
    weft_report_end(&self->head);
}

void weft_group_report_failure(weft_group_report *self, const char *cause)
{
    weft_report_begin(&self->head);
    if (self->failure[0] == '\0')
        snprintf(self->failure, sizeof self->failure, "%s", cause);
    weft_report_end(&self->head);
}
