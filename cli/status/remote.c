/* Asking the ranks on other hosts for their reports. Each rank's monitor thread answers, at the
 * port that it has anyway, and only to a client that proves the job's secret. */
#include "status/survey.h"

#include "base/clock.h"
#include "base/process.h"
#include "base/rank_set.h"
#include "monitor/connection.h"
#include "monitor/router_report.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    ANSWER_MS = 750,
    MOST_AT_ONCE = 512, /* which the usual limit on descriptors allows */
    MOST_ANSWER_BYTES = 1 << 28,
};

typedef struct query {
    weft_handshake handshake;
    uint64_t deadline;
    int peer;
    weft_monitor_msg answer;
    size_t sent, answer_received, reports_received;
    weft_reports reports;
} query;

/* The queries of one job's ranks. A place with the descriptor -1 is free. */
typedef struct queries {
    cli_survey *survey;
    const weft_router_report *router;
    weft_rank_set known; /* the peers that need no query */
    uint16_t next_peer;
    struct pollfd fds[MOST_AT_ONCE];
    query each[MOST_AT_ONCE];
} queries;

static weft_io advance(query *self, int fd)
{
    static const weft_monitor_msg request = {WEFT_MSG_REPORT};
    weft_io result = weft_handshake_advance(&self->handshake, fd);

    if (result == WEFT_IO_DONE)
        result = weft_tcp_write(fd, &request, sizeof request, &self->sent);
    if (result == WEFT_IO_DONE)
        result = weft_tcp_read(fd, &self->answer, sizeof self->answer, &self->answer_received);
    if (result != WEFT_IO_DONE)
        return result;
    const size_t bytes = self->answer.bytes;
    if (self->answer.kind != WEFT_MSG_REPORT || bytes == 0 || bytes > MOST_ANSWER_BYTES ||
        (!self->reports.data && !weft_reports_extend(&self->reports, bytes)))
        return WEFT_IO_CLOSED;
    return weft_tcp_read(fd, self->reports.data, bytes, &self->reports_received);
}

/* `code` is the errno of the connection, or 0. */
static weft_status note_unanswered(queries *self, int peer, int code)
{
    const weft_sockaddr *address = &self->router->addresses[peer];
    cli_unanswered *added = weft_calloc(sizeof *added, "a rank");

    if (!added)
        return WEFT_ERR_RESOURCE;
    *added = (cli_unanswered){.group = self->router->group, peer, code == ECONNREFUSED};
    getnameinfo(&address->any, weft_sockaddr_size(address), added->address, sizeof added->address,
                NULL, 0, NI_NUMERICHOST);
    weft_list_append(&self->survey->unanswered, &added->link);
    return WEFT_OK;
}

/* Starts the next query, if the place is free. */
static weft_status start_next(queries *self, size_t place)
{
    const weft_router_report *router = self->router;

    for (; self->fds[place].fd < 0 && self->next_peer < router->size; self->next_peer++) {
        const weft_sockaddr *address = &router->addresses[self->next_peer];
        if (weft_ranks_have(&self->known, self->next_peer))
            continue;
        self->each[place] =
            (query){{.is_client = true}, weft_after(weft_now(), ANSWER_MS), self->next_peer};
        WEFT_TRY(
            weft_handshake_secret(&router->secret, address, &self->each[place].handshake.secret));
        self->fds[place] = (struct pollfd){weft_tcp_connect(address), POLLOUT, 0};
        if (self->fds[place].fd < 0)
            WEFT_TRY(note_unanswered(self, self->next_peer, errno));
    }
    return WEFT_OK;
}

static weft_status serve(queries *self, size_t place)
{
    struct pollfd *polled = &self->fds[place];
    query *asked = &self->each[place];

    if (polled->fd < 0)
        return WEFT_OK;
    errno = 0;
    const weft_io result = polled->revents ? advance(asked, polled->fd) : WEFT_IO_PENDING;
    const int code = errno;
    polled->events = asked->handshake.messages == 0 ? POLLOUT : POLLIN;
    if (result == WEFT_IO_PENDING && weft_now() < asked->deadline)
        return WEFT_OK;
    weft_fd_close(polled->fd);
    polled->fd = -1;
    if (result == WEFT_IO_DONE)
        return cli_survey_add(self->survey, (cli_source){.reports = asked->reports});
    free(asked->reports.data);
    return note_unanswered(self, asked->peer, code);
}

static weft_status run(queries *self)
{
    const size_t places = weft_min(MOST_AT_ONCE, (size_t)self->router->size);

    for (size_t place = 0; place < places; place++)
        self->fds[place].fd = -1;
    for (;;) {
        bool is_over = true;
        for (size_t place = 0; place < places; place++) {
            WEFT_TRY(serve(self, place));
            WEFT_TRY(start_next(self, place));
            is_over &= self->fds[place].fd < 0;
        }
        if (is_over)
            return WEFT_OK;
        poll(self->fds, places, (int)(WEFT_CLOCK_PERIOD / WEFT_MILLISECOND));
    }
}

/* The next router's report of `source`, from `*at` on, or NULL. */
static const weft_router_report *next_router(const cli_source *source, size_t *at)
{
    for (const weft_report *each; (each = weft_reports_at(&source->reports, *at));) {
        *at += each->bytes;
        if (weft_router_report_parse(each))
            return weft_router_report_parse(each);
    }
    return NULL;
}

/* Finds the job's peers on this host. False unless `self->router` is the first that is chosen. */
static bool find_known(queries *self)
{
    const weft_router_report *first = NULL;

    self->known = (weft_rank_set){{0}};
    WEFT_FOR_EACH (cli_source, source, &self->survey->sources) {
        size_t at = 0;
        for (const weft_router_report *each; (each = next_router(source, &at));) {
            if (!weft_secrets_equal(&each->secret, &self->router->secret))
                continue;
            first = !first && source->is_chosen ? each : first;
            if (first && first != self->router)
                return false;
            weft_ranks_add(self->known.words, each->rank);
        }
    }
    return true;
}

/* The peers' addresses are those of the rank's network. Only root can enter a container's. */
static void enter_network_of(pid_t pid)
{
    const int fd = open(weft_format("/proc/%d/ns/net", (int)pid).chars, O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        setns(fd, CLONE_NEWNET);
        close(fd);
    }
}

weft_status cli_survey_other_hosts(cli_survey *self)
{
    static queries job;

    job.survey = self;
    WEFT_FOR_EACH (cli_source, source, &self->sources) {
        for (size_t at = 0; source->is_chosen && (job.router = next_router(source, &at));) {
            if (!find_known(&job))
                continue;
            job.next_peer = 0;
            enter_network_of(source->pid);
            WEFT_TRY(weft_hmac_load(NULL));
            WEFT_TRY(run(&job));
        }
    }
    return WEFT_OK;
}
