/* The root's side of the bootstrap. On a Unix socket an admitted joiner enters the shared memory
 * and disconnects, and the first cause is kept in that memory. Over TCP a joiner stays connected
 * until the reply, so that its death shows. */
#include "bootstrap/join.h"

#include "base/arena.h"
#include "base/process.h"
#include "net/server.h"
#include "net/unix_socket.h"

#include <errno.h>

enum {
    SPARE_SOCKETS = 64, /* for connections that have not said who they are */
    REPLY_MS = 3000,
    LINGER_MS = 3000,       /* after a mismatch or a refusal */
    URGENT_LINGER_MS = 300, /* after a loss or a timeout */
};

typedef struct joiner {
    weft_socket socket; /* pinned once it is admitted, or is to be told of a failure */
    int rank;
    size_t received;
    weft_join_request request;
} joiner;

typedef struct root {
    weft_bootstrap *bootstrap;
    const weft_group_config *config;
    weft_local_monitor *local;
    weft_server server;
    weft_join_reply reply; /* its error is the first cause */
    uint64_t linger_until;
    bool has_turned_away;
    int present;       /* the ranks below this have come */
    int *claims;       /* by rank */
    weft_cpus *cpus;   /* by rank, over TCP */
    uint64_t *threads; /* a hash table of those that have sent a request */
    int thread_count;
} root;

static bool has_failed(const root *self)
{
    return self->reply.error.status != WEFT_OK;
}

static void fail(root *self, weft_status status)
{
    if (status != WEFT_OK && !has_failed(self))
        weft_error_keep(&self->reply.error,
                        self->local ? weft_local_monitor_break(self->local, status) : status);
}

static bool is_absent(const void *context, int rank)
{
    const root *self = context;
    return self->local ? weft_bootstrap_is_absent(self->local, rank) : self->claims[rank] == 0;
}

static bool describe_absent(const void *context, int rank, weft_text *state)
{
    weft_text_add(state, WEFT_NEVER_ARRIVED);
    return is_absent(context, rank);
}

/* Over TCP: the wait of `rank`, which is the root or a joiner, has failed with `status`. */
static void give_up(root *self, int rank, weft_status status, uint64_t timeout_ms)
{
    status = weft_diagnose_wait(weft_bootstrap_names(self->bootstrap, rank), status, "start-up",
                                timeout_ms, describe_absent, self);
    if (self->has_turned_away)
        weft_report_turned_away(status);
    fail(self, status);
}

static void lose(root *self, int rank, const char *exit_reason)
{
    const weft_rank_names names = weft_bootstrap_names(self->bootstrap, self->config->rank);

    fail(self, self->local ? weft_monitor_lose_local(self->bootstrap->monitor, rank, "start-up")
                           : weft_diagnose_loss(names, rank, exit_reason, "start-up"));
}

/* Ranks that disagree on the size may outnumber it. The table stays at most half full. */
static size_t thread_places(const root *self)
{
    return 4 * ((size_t)self->config->size + WEFT_FEW_RANKS);
}

/* Records the sending thread, and says whether it has sent a request before. */
static bool is_repeated(root *self, const weft_join_request *request)
{
    const uint64_t process = weft_hash(request->info.host_hash.host, (uint64_t)request->process);
    const uint64_t thread = weft_hash(process, request->thread) | 1;
    size_t place = thread / 2 % thread_places(self);

    for (; self->threads[place] != 0; place = (place + 1) % thread_places(self))
        if (self->threads[place] == thread)
            return true;
    if (2 * (size_t)self->thread_count < thread_places(self)) {
        self->threads[place] = thread;
        self->thread_count++;
    }
    return false;
}

static void admit(root *self, joiner *from)
{
    const int fd = from->socket.fd;
    weft_join_request *request = &from->request;
    const weft_join_ack ack = {self->bootstrap->root_id, self->config->rank};

    /* A joiner that knows of this bootstrap's failure is back for the next. It is kept waiting, or
     * it would become the next root, and late joiners would go there and never learn the cause. */
    if (is_repeated(self, request) && has_failed(self))
        return;
    if (!self->local)
        weft_tcp_write(fd, &ack, sizeof ack, &(size_t){0});
    /* A restarted rank may come before the watch has seen its death, and is no second claim. */
    if (self->local && request->rank >= 0 && request->rank < self->config->size &&
        weft_local_monitor_is_gone(self->local, request->rank))
        lose(self, request->rank, WEFT_DIED);
    fail(self, weft_join_request_check(self->claims, self->config, request, request->process));
    from->socket.is_pinned = true;
    from->rank = has_failed(self) ? 0 : request->rank;
    if (!has_failed(self) && self->local) {
        weft_unix_send(fd, &self->reply, sizeof self->reply, self->local->segment->fd);
    } else if (!has_failed(self)) {
        self->bootstrap->infos[request->rank] = request->info;
        self->cpus[request->rank] = request->cpus;
    }
}

/* This and the next read an authenticated request for this root, or end the connection. */
static weft_io receive_local(root *self, joiner *from)
{
    const int fd = from->socket.fd;
    static const weft_error wrong_key = {WEFT_ERR_INVALID,
                                         "the group at this address has another key"};
    const weft_io result = weft_unix_receive(fd, &from->request, sizeof from->request, NULL);

    if (result != WEFT_IO_DONE)
        return result;
    /* A process in another PID namespace has no number here, but must still count as a claim. */
    const pid_t process = weft_unix_peer(fd);
    from->request.process = process > 0 ? process : -1;
    if (weft_secrets_equal(&from->request.secret, &self->config->key.secret))
        return WEFT_IO_DONE;
    self->local->control->has_turned_away = true;
    weft_unix_send(fd, &wrong_key, sizeof wrong_key, -1);
    return WEFT_IO_CLOSED;
}

static weft_io receive_tcp(root *self, joiner *from)
{
    const int fd = from->socket.fd;
    weft_io result = weft_handshake_advance(&from->socket.handshake, fd);

    self->has_turned_away |= result == WEFT_IO_CLOSED && errno == EACCES;
    if (result == WEFT_IO_DONE)
        result = weft_tcp_read(fd, &from->request, sizeof from->request, &from->received);
    if (result != WEFT_IO_DONE)
        return result;
    from->received = 0;
    return from->request.root_id == self->bootstrap->root_id ? WEFT_IO_DONE : WEFT_IO_CLOSED;
}

static bool serve(void *context, weft_socket *socket)
{
    root *self = context;
    joiner *from = (joiner *)socket;
    const weft_io result = (self->local ? receive_local : receive_tcp)(self, from);

    if (result == WEFT_IO_DONE && (!socket->is_pinned || self->local))
        admit(self, from);
    else if (result == WEFT_IO_DONE)
        give_up(self, from->rank, from->request.gave_up, from->request.timeout_ms);
    else if (result == WEFT_IO_CLOSED && socket->is_pinned &&
             (!self->local || is_absent(self, from->rank)))
        lose(self, from->rank, WEFT_DIED);
    return result != WEFT_IO_CLOSED;
}

/* The root works this out, since the ranks' CPUs would be most of what each joiner receives. */
static weft_cpu_sharing sharing_of(const root *self, int rank)
{
    const weft_peer_info *infos = self->bootstrap->infos;
    weft_cpu_sharing sharing = {&self->cpus[rank]};

    for (int other = 0; other < self->config->size; other++)
        if (infos[other].host_hash.machine == infos[rank].host_hash.machine)
            weft_cpu_sharing_add(&sharing, &self->cpus[other]);
    sharing.own = NULL;
    return sharing;
}

static weft_status send_reply(const root *self, const joiner *to)
{
    const weft_tcp_wait wait = {to->socket.fd, weft_after(weft_now(), REPLY_MS)};

    WEFT_TRY(weft_tcp_send(&wait, &self->reply, sizeof self->reply));
    if (has_failed(self))
        return WEFT_OK;
    const weft_cpu_sharing sharing = sharing_of(self, to->rank);
    WEFT_TRY(weft_tcp_send(&wait, self->bootstrap->infos,
                           (size_t)self->config->size * sizeof(weft_peer_info)));
    return weft_tcp_send(&wait, &sharing, sizeof sharing);
}

/* A joiner that cannot be told is dead, which the monitors will find. */
static void send_replies(root *self)
{
    WEFT_FOR_EACH (weft_socket, socket, &self->server.sockets) {
        if (!socket->is_pinned)
            continue;
        send_reply(self, (joiner *)socket);
        weft_server_close(&self->server, socket);
    }
}

static bool has_lingered(root *self)
{
    const weft_status cause = self->reply.error.status;
    const bool is_urgent = cause != WEFT_ERR_MISMATCH && cause != WEFT_ERR_REFUSED;

    if (self->linger_until == 0)
        self->linger_until = weft_after(weft_now(), is_urgent ? URGENT_LINGER_MS : LINGER_MS);
    return cause == WEFT_RETRY || self->thread_count >= self->config->size - 1 ||
           weft_now() >= self->linger_until;
}

static weft_poll poll_joiners(void *context)
{
    root *self = context;

    if (self->local) /* a joiner may have broken the group */
        fail(self, weft_local_monitor_check(self->local));
    if (weft_server_progress(&self->server) == EACCES && self->local)
        self->local->control->has_turned_away = true;
    if (has_failed(self)) {
        send_replies(self);
        return has_lingered(self) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
    }
    while (self->present < self->config->size && !is_absent(self, self->present))
        self->present++;
    return self->present == self->config->size ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* Why a rank that has not arrived never will, or NULL. */
static const char *exit_reason_of(const root *self, int rank)
{
    const weft_group_config *config = self->config;
    weft_remote_monitor *parent = self->bootstrap->parent.monitor;

    if (parent)
        return weft_remote_monitor_exit_reason(parent, config->parent_ranks[rank]);
    return config->is_gone && config->is_gone(config->gone_context, rank) ? WEFT_DIED : NULL;
}

/* A failure is only recorded here. poll_joiners ends the wait, after lingering. */
static weft_status watch_joiners(void *context)
{
    root *self = context;
    const weft_group_config *config = self->config;

    if (config->watch && !has_failed(self))
        fail(self, config->watch(config->context));
    if (self->local)
        weft_bootstrap_watch_local(self->bootstrap->monitor);
    else
        weft_node_publish_wait(config->start_up, WEFT_IN_COLLECTIVE, (weft_hop){0}, is_absent,
                               self);
    for (int rank = 0; rank < config->size; rank++) {
        const char *exit_reason = self->claims[rank] == 0 ? exit_reason_of(self, rank) : NULL;
        if (exit_reason)
            lose(self, rank, exit_reason);
    }
    return WEFT_OK;
}

/* Each joiner holds a connection. A root without room for them says so as long as after a mismatch.
 */
static void make_room_for_joiners(root *self)
{
    const weft_group_config *config = self->config;
    const weft_text who =
        weft_format("%s, which admits %d ranks,",
                    weft_rank_name(config->job_ranks, config->rank).chars, config->size);

    if (config->size > WEFT_FEW_RANKS && weft_fd_make_room(config->size, who.chars) != WEFT_OK) {
        fail(self, WEFT_ERR_RESOURCE);
        self->linger_until = weft_after(weft_now(), LINGER_MS);
    }
}

static weft_status run(root *self)
{
    weft_bootstrap *bootstrap = self->bootstrap;
    const weft_group_config *config = self->config;
    weft_join_request own;

    weft_join_request_init(&own, config);
    fail(self, weft_join_request_check(self->claims, config, &own, own.process));
    if (!self->local) {
        self->cpus[config->rank] = bootstrap->cpus;
        make_room_for_joiners(self);
        WEFT_TRY(weft_root_secret(bootstrap, &bootstrap->address, &self->server.secret));
        WEFT_TRY(weft_random(&self->reply.id, sizeof self->reply.id));
        WEFT_TRY(weft_random(&self->reply.salt, sizeof self->reply.salt));
        WEFT_TRY(weft_bootstrap_finish(bootstrap, &self->reply));
    }
    const weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_joiners,
                                 .watch = watch_joiners,
                                 .context = self,
                                 .fds = &(struct pollfd){self->server.epoll, POLLIN, 0},
                                 .fd_count = 1,
                                 .timeout_ms = weft_timeout_until(bootstrap->deadline),
                                 .may_block = config->store != NULL});
    if (self->local)
        return status == WEFT_OK ? weft_local_monitor_check(self->local)
                                 : weft_bootstrap_give_up_local(bootstrap, status);
    if (status != WEFT_OK)
        give_up(self, config->rank, status, config->timeout_ms);
    send_replies(self);
    bootstrap->sharing = sharing_of(self, config->rank);
    bootstrap->sharing.own = &bootstrap->cpus;
    weft_error_raise(&self->reply.error);
    return status == WEFT_ERR_INTERRUPTED ? status : self->reply.error.status;
}

static void lay_out(root *self, weft_arena *arena)
{
    const size_t size = (size_t)self->config->size;

    self->claims = weft_arena_take(arena, size * sizeof *self->claims);
    self->cpus = weft_arena_take(arena, self->local ? 0 : size * sizeof *self->cpus);
    self->threads = weft_arena_take(arena, thread_places(self) * sizeof *self->threads);
}

weft_status weft_root_run(weft_bootstrap *self)
{
    root state = {self,
                  &self->config,
                  self->local,
                  {self->listener, self->local ? weft_unix_accept : weft_accept, sizeof(joiner),
                   self->config.size + SPARE_SOCKETS, serve, .context = &state}};
    weft_arena arena = {0};

    lay_out(&state, &arena);
    WEFT_TRY(weft_arena_reserve_zeros(&arena, "start-up"));
    lay_out(&state, &arena);
    weft_status status = weft_server_start(&state.server, NULL);
    if (status == WEFT_OK) {
        status = run(&state);
        weft_server_stop(&state.server);
    }
    free(arena.memory);
    return status;
}
