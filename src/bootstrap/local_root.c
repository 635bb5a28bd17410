/* The host's side of the meeting. */
#include "bootstrap/local_join.h"

#include "base/process.h"
#include "net/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { MAX_VISITORS = 64 }; /* at once; others are turned away and try again */

typedef struct host {
    const weft_group_config *config;
    weft_local_monitor *monitor;
    struct pollfd fds[1 + MAX_VISITORS]; /* the listener, then the visitors; -1: free */
    int admitted[1 + MAX_VISITORS];      /* the rank that a visitor was let in as, or -1 */
    weft_joiner_list guests;
} host;

/* Returns the rank that the visitor is let in as, or -1. */
static int answer(host *self, int fd, weft_join_request *request)
{
    /* A process in another PID namespace has no number here, but must still count as a claim. */
    const pid_t peer = weft_unix_peer(fd), process = peer > 0 ? peer : -1;
    weft_error reply = {WEFT_OK, ""};

    weft_join_request_terminate(request);
    if (!weft_secrets_equal(&request->secret, &self->config->key.secret)) {
        self->monitor->control->has_turned_away = true;
        reply = (weft_error){WEFT_ERR_INVALID, "the group at this address has another key"};
        weft_unix_send(fd, &reply, sizeof reply, -1);
        return -1;
    }
    /* One that has heard of this meeting's failure is back for the next. */
    if (weft_joiner_is_back(&self->guests, weft_hash((uint64_t)process, request->thread)) &&
        weft_local_monitor_is_broken(self->monitor))
        return -1;

    const weft_status status =
        weft_join_request_check(&self->guests, self->config, request, process);
    if (status != WEFT_OK)
        weft_local_monitor_break(self->monitor, status);

    weft_error_keep(&reply, weft_local_monitor_check(self->monitor));
    const bool admitted = reply.status == WEFT_OK;
    weft_unix_send(fd, &reply, sizeof reply, admitted ? self->monitor->segment->fd : -1);
    return admitted ? request->rank : -1;
}

static void serve(host *self, size_t visitor)
{
    const int fd = self->fds[visitor].fd, rank = self->admitted[visitor];
    weft_join_request request;
    const weft_arrival arrival = weft_unix_receive(fd, &request, sizeof request, NULL);

    if (arrival == WEFT_NOTHING_YET)
        return;
    if (arrival == WEFT_MESSAGE && (self->admitted[visitor] = answer(self, fd, &request)) >= 0)
        return;
    if (rank >= 0 && atomic_load(&self->monitor->control->members[rank].state) == WEFT_ABSENT)
        weft_local_monitor_lose(self->monitor, rank, "start-up");
    weft_fd_close(fd);
    self->fds[visitor].fd = -1;
}

static void accept_visitors(host *self)
{
    size_t place = 1;

    for (int fd; (fd = weft_unix_accept(self->fds[0].fd)) >= 0;) {
        while (place <= MAX_VISITORS && self->fds[place].fd >= 0)
            place++;
        if (place > MAX_VISITORS) {
            weft_fd_close(fd);
            return;
        }
        self->fds[place] = (struct pollfd){.fd = fd, .events = POLLIN};
        self->admitted[place] = -1;
    }
    if (errno == EACCES)
        self->monitor->control->has_turned_away = true;
}

static weft_poll poll_meeting(void *context)
{
    host *self = context;
    const weft_local_monitor *monitor = self->monitor;

    accept_visitors(self);
    for (size_t visitor = 1; visitor <= MAX_VISITORS; visitor++)
        if (self->fds[visitor].fd >= 0)
            serve(self, visitor);
    if (weft_local_monitor_is_broken(monitor))
        return weft_guests_are_told(&self->guests, self->config, weft_local_monitor_check(monitor))
                   ? WEFT_POLL_DONE
                   : WEFT_POLL_IDLE;
    for (int rank = 0; rank < monitor->size; rank++)
        if (atomic_load(&monitor->control->members[rank].state) == WEFT_ABSENT)
            return WEFT_POLL_IDLE;
    return WEFT_POLL_DONE;
}

/* A loss only breaks the group here. poll_meeting ends the wait, once it has lingered. */
static weft_status watch_meeting(void *context)
{
    const host *self = context;
    const weft_group_config *config = self->config;

    const bool asks = config->watch && !weft_local_monitor_is_broken(self->monitor);
    const weft_status status = asks ? config->watch(config->context) : WEFT_OK;
    if (status != WEFT_OK)
        weft_local_monitor_break(self->monitor, status);
    weft_meeting_watch(self->monitor);
    for (int rank = 0; config->is_gone && rank < config->size; rank++)
        if (self->guests.claims[rank] == 0 && config->is_gone(config->context, rank))
            weft_local_monitor_lose(self->monitor, rank, "start-up");
    return WEFT_OK;
}

/* Listens only if a descriptor is left for visitors: a host without one could tell nobody. */
static weft_status listen_with_room(const weft_key *key, int *listener)
{
    const int spare = open("/", O_PATH | O_CLOEXEC);
    if (spare < 0)
        return weft_fail_errno("cannot receive the other ranks");
    const weft_status status = weft_unix_listen(key, listener);
    close(spare);
    return status;
}

weft_status weft_host_meeting(const weft_group_config *config, weft_local_monitor *monitor,
                              bool *hosted)
{
    host self = {.config = config, .monitor = monitor};
    weft_segment *segment;

    for (size_t i = 0; i <= MAX_VISITORS; i++)
        self.fds[i] = (struct pollfd){.fd = -1, .events = POLLIN};
    WEFT_TRY(weft_meeting_create_segment(config, &segment));
    weft_status status = listen_with_room(&config->key, &self.fds[0].fd);
    if (self.fds[0].fd < 0) {
        weft_segment_release(segment);
        return status;
    }
    *hosted = true;
    weft_local_monitor_enter(monitor, segment);
    self.guests.claims[config->rank] = getpid();

    status = weft_wait(&(weft_waiter){.poll = poll_meeting,
                                      .watch = watch_meeting,
                                      .context = &self,
                                      .fds = self.fds,
                                      .fd_count = 1 + MAX_VISITORS,
                                      .timeout_ms = config->timeout_ms,
                                      .may_block = config->store != NULL});
    status = status == WEFT_OK ? weft_local_monitor_check(monitor)
                               : weft_meeting_give_up(config, monitor, status);

    /* The address is free again before any rank can want it for its next group. */
    for (size_t i = 0; i <= MAX_VISITORS; i++)
        weft_fd_close(self.fds[i].fd);
    if (status == WEFT_OK) {
        atomic_store(&monitor->control->open, true);
        weft_eventcount_notify(&monitor->control->eventcount);
    }
    return status;
}
