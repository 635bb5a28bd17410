#include "run/relay.h"

#include "run/lines.h"

#include "base/process.h"
#include "base/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
    HOLD_MS = 100,            /* before a terminal shows an unfinished line, such as a prompt */
    AHEAD_MS = 1000,          /* that a report waits for the other file's reader */
    MAX_PIPE_BYTES = 1 << 20, /* Linux's default limit */
    REQUESTS = -1,            /* in place of a rank */
};

typedef struct request {
    cli_report report;
    uint64_t deadline; /* of the wait for `ahead` */
} request;

struct cli_relay {
    pthread_t thread;
    int epoll;
    int requests[2]; /* a pipe, whose end of file asks the thread to finish */
    bool prints_reports, is_terminal;
    const cli_relay *ahead;
    atomic_int reports; /* that it is done with */
    cli_lines lines;
    atomic_int sources[]; /* by rank, or -1 */
};

static void close_source(cli_relay *self, int rank)
{
    weft_fd_close(atomic_exchange(&self->sources[rank], -1));
    cli_lines_end(&self->lines, rank);
}

/* Returns the number of bytes. Once the file has failed, a rank that writes gets a broken pipe. */
static size_t copy_some(cli_relay *self, int rank)
{
    const int source = self->sources[rank];
    char bytes[sizeof self->lines.buffer];

    if (source < 0)
        return 0;
    const ssize_t count = self->lines.error == 0 ? read(source, bytes, sizeof bytes) : 0;
    if (count > 0) {
        cli_lines_add(&self->lines, rank, bytes, (size_t)count);
        return (size_t)count;
    }
    if (count == 0 || errno != EAGAIN) /* a pseudo-terminal ends in EIO */
        close_source(self, rank);
    return 0;
}

/* It does not wait for the end of file, since a child of the rank may write on for ever. */
static void drain(cli_relay *self, int rank)
{
    for (size_t total = 0, count = 1; count > 0 && total < MAX_PIPE_BYTES; total += count)
        count = copy_some(self, rank);
    cli_lines_end(&self->lines, rank);
}

static weft_poll poll_ahead(void *context)
{
    const cli_relay *self = context;
    return self->ahead->reports > self->reports ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* Returns false when there are no more. */
static bool serve_request(cli_relay *self)
{
    request next;

    if (read(self->requests[0], &next, sizeof next) != sizeof next)
        return false;
    if (next.report.rank >= 0)
        drain(self, next.report.rank);
    if (self->ahead)
        weft_wait(&(weft_waiter){
            .poll = poll_ahead, .context = self, .timeout_ms = weft_timeout_until(next.deadline)});
    if (self->prints_reports)
        cli_lines_say(&self->lines, next.report.line);
    self->reports++;
    return true;
}

/* Returns when to call it again. */
static uint64_t release_old_lines(cli_relay *self)
{
    const uint64_t now = weft_monotonic();

    for (int rank = 0; rank < self->lines.ranks; rank++) {
        const cli_line *line = &self->lines.by_rank[rank];
        if (line->held_bytes > 0 && now >= weft_after(line->held_since, HOLD_MS))
            cli_lines_release(&self->lines, rank);
    }
    return weft_after(now, HOLD_MS / 4);
}

static void *relay_main(void *context)
{
    cli_relay *self = context;
    uint64_t next_release = 0;

    for (bool is_open = true; is_open;) {
        const bool is_timing = self->is_terminal && self->lines.held_bytes > 0;
        struct epoll_event event;

        if (epoll_wait(self->epoll, &event, 1, is_timing ? HOLD_MS / 4 : -1) == 1) {
            if (event.data.fd == REQUESTS)
                is_open = serve_request(self);
            else
                copy_some(self, event.data.fd);
        }
        if (is_timing && weft_monotonic() >= next_release)
            next_release = release_old_lines(self);
    }
    for (int rank = 0; rank < self->lines.ranks; rank++) {
        drain(self, rank);
        close_source(self, rank);
    }
    return NULL;
}

static bool watch(const cli_relay *self, int fd, int rank)
{
    return epoll_ctl(self->epoll, EPOLL_CTL_ADD, fd,
                     &(struct epoll_event){.events = EPOLLIN, .data.fd = rank}) == 0;
}

static weft_status start(cli_relay *self)
{
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (self->epoll < 0 || pipe2(self->requests, O_CLOEXEC) != 0 ||
        !watch(self, self->requests[0], REQUESTS))
        return weft_fail_errno("cannot watch the ranks' output");
    return weft_thread_start(&self->thread, "weft-relay", relay_main, self);
}

cli_relay *cli_relay_start(int fd, int ranks, bool prints_reports, const cli_relay *ahead)
{
    cli_relay *self =
        weft_calloc(sizeof *self + (size_t)ranks * sizeof *self->sources, "the ranks' output");

    if (!self || !cli_lines_open(&self->lines, fd, ranks)) {
        free(self);
        return NULL;
    }
    self->requests[0] = self->requests[1] = -1;
    self->prints_reports = prints_reports;
    self->is_terminal = isatty(fd);
    self->ahead = ahead;
    for (int rank = 0; rank < ranks; rank++)
        self->sources[rank] = -1;
    if (start(self) == WEFT_OK)
        return self;
    cli_relay_finish(self);
    cli_relay_free(self);
    return NULL;
}

void cli_relay_add(cli_relay *self, int rank, int source)
{
    self->sources[rank] = source;
    /* A broken pipe ends the rank, whereas a pipe that nobody reads would hang it. */
    if (!watch(self, source, rank))
        weft_fd_close(atomic_exchange(&self->sources[rank], -1));
}

/* A job has few reports, so they all fit the pipe. */
void cli_relay_report(cli_relay *self, const cli_report *report)
{
    const request next = {*report, weft_after(weft_now(), AHEAD_MS)};

    while (write(self->requests[1], &next, sizeof next) < 0 && errno == EINTR)
        continue;
}

void cli_relay_finish(cli_relay *self)
{
    close(self->requests[1]);
}

int cli_relay_join(cli_relay *self)
{
    pthread_join(self->thread, NULL);
    return self->lines.error;
}

void cli_relay_free(cli_relay *self)
{
    cli_lines_close(&self->lines);
    close(self->requests[0]);
    close(self->epoll);
    free(self);
}
