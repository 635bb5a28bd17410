/* The hub's side of the meeting. */
#include "bootstrap/join.h"

#include "base/process.h"
#include "base/wait.h"
#include "net/handshake.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Places for connections that have not said who they are. With none free, they take turns. */
enum { SPARE_PLACES = 64, ANSWER_MS = 3000 };

typedef struct visitor {
    int rank; /* -1 until it is admitted */
    weft_handshake handshake;
    size_t received;
    weft_visit visit;
} visitor;

typedef struct hub {
    weft_bootstrap *meeting;
    uint64_t number;
    weft_status (*watch)(void *context);
    void *context;
    weft_secret secret;
    bool has_turned_away;
    weft_joiner_list guests;
    weft_join_reply verdict;
    int admitted;
    size_t places, next_place;
    struct pollfd fds[WEFT_MAX_RANKS + SPARE_PLACES + 1]; /* the visitors, then the listener */
    visitor visitors[];
} hub;

static void fail(hub *self, weft_status status)
{
    if (self->verdict.error.status == WEFT_OK)
        weft_error_keep(&self->verdict.error, status);
}

static bool is_absent(const void *context, int rank)
{
    return ((const hub *)context)->guests.claims[rank] == 0;
}

static bool describe_absent(const void *context, int rank, weft_text *state)
{
    weft_text_add(state, WEFT_NEVER_ARRIVED);
    return is_absent(context, rank);
}

static void give_up(hub *self, int rank, weft_status status, uint64_t timeout_ms)
{
    status = weft_diagnose_wait(weft_bootstrap_names(self->meeting, rank), status, "start-up",
                                timeout_ms, describe_absent, self);
    if (self->has_turned_away)
        weft_report_turned_away(status);
    fail(self, status);
}

static void lose(hub *self, int rank, const char *exit_reason)
{
    const weft_rank_names names = weft_bootstrap_names(self->meeting, self->meeting->config.rank);
    fail(self, weft_diagnose_loss(names, rank, exit_reason, "start-up"));
}

static void hang_up(hub *self, size_t place)
{
    weft_fd_close(self->fds[place].fd);
    self->fds[place].fd = -1;
    self->visitors[place].rank = -1;
}

static void admit(hub *self, size_t place)
{
    const weft_group_config *config = &self->meeting->config;
    weft_visit *visit = &self->visitors[place].visit;
    const weft_join_ack welcome = {self->number, config->rank};

    weft_join_request_terminate(&visit->request);
    if (visit->hub != self->number) {
        hang_up(self, place);
        return;
    }
    /* One that has heard of this meeting's failure is back for the next. It is kept waiting, or it
     * would become the next hub, and latecomers would go there and never hear. */
    const uint64_t process = weft_hash(visit->info.where.host, (uint64_t)visit->process);
    if (weft_joiner_is_back(&self->guests, weft_hash(process, visit->request.thread)) &&
        self->verdict.error.status != WEFT_OK)
        return;
    weft_tcp_write(self->fds[place].fd, &welcome, sizeof welcome, &(size_t){0});
    fail(self, weft_join_request_check(&self->guests, config, &visit->request, visit->process));
    /* After a failure the rank only marks a visitor as one to be told. */
    self->visitors[place].rank = self->verdict.error.status == WEFT_OK ? visit->request.rank : 0;
    if (self->verdict.error.status == WEFT_OK) {
        self->meeting->infos[visit->request.rank] = visit->info;
        self->admitted++;
    }
}

static void serve(hub *self, size_t place)
{
    visitor *guest = &self->visitors[place];
    const int fd = self->fds[place].fd;
    weft_io result = weft_handshake_advance(&guest->handshake, fd);

    self->has_turned_away |= result == WEFT_IO_CLOSED && errno == EACCES;
    if (result == WEFT_IO_DONE)
        result = weft_tcp_read(fd, &guest->visit, sizeof guest->visit, &guest->received);
    if (result == WEFT_IO_PENDING)
        return;
    guest->received = 0;
    if (result == WEFT_IO_DONE && guest->rank < 0) {
        admit(self, place);
    } else if (result == WEFT_IO_DONE) {
        give_up(self, guest->rank, guest->visit.gave_up, guest->visit.timeout_ms);
    } else {
        if (guest->rank >= 0)
            lose(self, guest->rank, WEFT_DIED);
        hang_up(self, place);
    }
}

/* The next place that is free or a stranger's. With none, that of a guest who is not admitted. */
static size_t find_place(hub *self)
{
    for (size_t tries = 0;; tries++) {
        const size_t place = self->next_place;
        const visitor *guest = &self->visitors[place];

        self->next_place = place + 1 < self->places ? place + 1 : 0;
        if (self->fds[place].fd < 0 || weft_handshake_is_unverified(&guest->handshake) ||
            (tries >= self->places && (guest->rank < 0 || self->verdict.error.status != WEFT_OK)))
            return place;
    }
}

static void accept_visitors(hub *self)
{
    for (size_t turn = 0; turn < SPARE_PLACES; turn++) {
        const int fd = weft_tcp_accept(self->meeting->listener);
        if (fd < 0)
            return;
        const size_t place = find_place(self);
        hang_up(self, place);
        self->fds[place].fd = fd;
        self->visitors[place] = (visitor){.rank = -1, .handshake = {self->secret}};
        serve(self, place);
    }
}

/* A guest that cannot be told is dead, which its peers' sentinels will find. */
static void tell_guests(hub *self)
{
    const weft_bootstrap *meeting = self->meeting;

    for (size_t place = 0; place < self->places; place++) {
        const weft_tcp_wait line = {self->fds[place].fd, weft_after(weft_now(), ANSWER_MS)};
        if (self->visitors[place].rank < 0)
            continue;
        if (weft_tcp_send(&line, &self->verdict, sizeof self->verdict) == WEFT_OK &&
            self->verdict.error.status == WEFT_OK)
            weft_tcp_send(&line, meeting->infos,
                          (size_t)meeting->config.size * sizeof(weft_peer_info));
        hang_up(self, place);
    }
}

static weft_poll poll_visitors(void *context)
{
    hub *self = context;
    const weft_group_config *config = &self->meeting->config;

    for (size_t place = 0; place < self->places; place++)
        if (self->fds[place].fd >= 0 && self->fds[place].revents)
            serve(self, place);
    accept_visitors(self);
    if (self->verdict.error.status == WEFT_OK)
        return self->admitted == config->size ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
    tell_guests(self);
    return weft_guests_are_told(&self->guests, config, self->verdict.error.status) ? WEFT_POLL_DONE
                                                                                   : WEFT_POLL_IDLE;
}

static weft_status watch_meeting(void *context)
{
    hub *self = context;
    const weft_group_config *config = &self->meeting->config;

    if (self->watch && self->verdict.error.status == WEFT_OK)
        fail(self, self->watch(self->context));
    for (int rank = 0; self->meeting->parent && rank < config->size; rank++) {
        const char *exit_reason =
            self->guests.claims[rank] == 0
                ? weft_remote_monitor_exit_reason(self->meeting->parent, config->parent_ranks[rank])
                : NULL;
        if (exit_reason)
            lose(self, rank, exit_reason);
    }
    weft_node_publish_wait(config->start_up, WEFT_IN_COLLECTIVE, (weft_hop){0}, is_absent, self);
    return WEFT_OK;
}

static weft_status preside(hub *self)
{
    weft_bootstrap *meeting = self->meeting;
    const weft_group_config *config = &meeting->config;
    weft_join_request own = weft_join_request_make(config);

    own.failure = config->failure;
    fail(self, weft_join_request_check(&self->guests, config, &own, getpid()));
    meeting->infos[config->rank] = meeting->info;
    WEFT_TRY(weft_root_secret(meeting, &meeting->address, &self->secret));
    WEFT_TRY(weft_random(&self->verdict.id, sizeof self->verdict.id));
    WEFT_TRY(weft_random(&self->verdict.salt, sizeof self->verdict.salt));
    WEFT_TRY(weft_meeting_conclude(meeting, &self->verdict));

    const weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_visitors,
                                 .watch = watch_meeting,
                                 .context = self,
                                 .fds = self->fds,
                                 .fd_count = self->places + 1,
                                 .timeout_ms = weft_timeout_until(meeting->deadline),
                                 .may_block = config->store != NULL});
    if (status != WEFT_OK)
        give_up(self, config->rank, status, config->timeout_ms);
    tell_guests(self);
    weft_error_raise(&self->verdict.error);
    return status == WEFT_ERR_INTERRUPTED ? status : self->verdict.error.status;
}

weft_status weft_root_run(weft_bootstrap *meeting, uint64_t number, weft_status (*watch)(void *),
                          void *context)
{
    const size_t places = (size_t)meeting->config.size + SPARE_PLACES;
    hub *self = weft_calloc(sizeof *self + places * sizeof(visitor), "start-up");

    if (!self)
        return WEFT_ERR_RESOURCE;
    *self = (hub){meeting, number, watch, context, .admitted = 1, .places = places};
    for (size_t place = 0; place < places; place++) {
        self->fds[place] = (struct pollfd){-1, POLLIN, 0};
        self->visitors[place].rank = -1;
    }
    self->fds[places] = (struct pollfd){meeting->listener, POLLIN, 0};

    const weft_status status = preside(self);
    for (size_t place = 0; place < places; place++)
        hang_up(self, place);
    free(self);
    return status;
}
