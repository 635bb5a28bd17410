/* The bootstrap on one host. The first rank to arrive is the root: it listens on a Unix socket at
 * the key's address, and passes the shared memory to each joiner. So every rank that has arrived is
 * watched, whichever is late, and two claims to one rank are always found. */
#include "bootstrap/join.h"

#include "base/process.h"
#include "net/unix_socket.h"

#include <fcntl.h>
#include <unistd.h>

typedef struct reply_wait {
    struct pollfd root;
    weft_io result;
    weft_error error; /* the start of a weft_join_reply */
    int memfd;
} reply_wait;

static weft_poll poll_reply(void *context)
{
    reply_wait *self = context;

    self->result = weft_unix_receive(self->root.fd, &self->error, sizeof self->error, &self->memfd);
    return self->result == WEFT_IO_PENDING ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

/* Returns the failure that the request carries. */
static weft_status send_request(const weft_bootstrap *self, int fd)
{
    weft_join_request request;

    weft_join_request_init(&request, &self->config);
    request.secret = self->config.key.secret;
    weft_unix_send(fd, &request, sizeof request, -1);
    return weft_error_raise(&request.failure);
}

/* Succeeds without entering if the root disconnects, as it does when its bootstrap is over. */
static weft_status join(weft_bootstrap *self, int fd)
{
    const weft_group_config *config = &self->config;
    reply_wait reply = {{fd, POLLIN, 0}};
    weft_segment *segment;

    WEFT_TRY(send_request(self, fd));
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_reply,
                                                  .context = &reply,
                                                  .fds = &reply.root,
                                                  .fd_count = 1,
                                                  .timeout_ms = config->timeout_ms});
    if (status != WEFT_OK)
        return weft_fail(status, "%s: process %d, which arrived first, has not answered",
                         weft_last_error(), (int)weft_unix_peer(fd));
    if (reply.result == WEFT_IO_CLOSED)
        return WEFT_OK;
    reply.error.message[sizeof reply.error.message - 1] = '\0';
    WEFT_TRY(weft_error_raise(&reply.error));

    if (reply.memfd < 0)
        status = weft_fail(WEFT_ERR_RESOURCE, "cannot receive the group's memory: a file "
                                              "descriptor is needed: raise ulimit -n");
    else
        status = weft_segment_attach(reply.memfd, config->rank, config->size, &segment);
    if (status != WEFT_OK) {
        weft_bootstrap_set_failure(self, status);
        return send_request(self, fd);
    }
    weft_local_monitor_enter(self->local, segment);
    return WEFT_OK;
}

static weft_poll poll_open(void *context)
{
    const weft_local_monitor *monitor = &((weft_monitor *)context)->local;
    const bool over = atomic_load(&monitor->control->open) || weft_local_monitor_is_broken(monitor);
    return over ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status await_open(const weft_bootstrap *self)
{
    weft_shm_control *control = self->local->control;
    const weft_status status = weft_wait(&(weft_waiter){.poll = poll_open,
                                                        .watch = weft_bootstrap_watch_local,
                                                        .context = self->monitor,
                                                        .eventcount = &control->eventcount,
                                                        .timeout_ms = self->config.timeout_ms});

    if (status != WEFT_OK)
        return weft_bootstrap_give_up_local(self, status);
    return atomic_load(&control->open) ? WEFT_OK : weft_local_monitor_check(self->local);
}

static weft_status create_segment(const weft_group_config *config, weft_segment **segment)
{
    weft_secret secret;

    WEFT_TRY(weft_random(&secret, sizeof secret));
    WEFT_TRY(weft_segment_create(config->rank, config->size, segment));
    (*segment)->control->secret = secret;
    return WEFT_OK;
}

/* A root without descriptors for its server and a joiner could tell nobody, so it checks first. */
static weft_status listen_with_room(const weft_key *key, int *listener)
{
    int spare[2];

    if (pipe2(spare, O_CLOEXEC) != 0)
        return weft_fail_errno("cannot receive the other ranks");
    const weft_status status = weft_unix_listen(key, listener);
    close(spare[0]);
    close(spare[1]);
    return status;
}

/* Succeeds without entering if another rank has just become the root. */
static weft_status try_as_root(weft_bootstrap *self)
{
    weft_segment *segment;

    WEFT_TRY(create_segment(&self->config, &segment));
    weft_status status = listen_with_room(&self->config.key, &self->listener);
    if (self->listener < 0) {
        weft_segment_release(segment);
        return status;
    }
    weft_local_monitor_enter(self->local, segment);
    status = weft_root_run(self);
    /* The address is free again before any rank can want it for its next group. */
    weft_fd_close(self->listener);
    if (status == WEFT_OK) {
        atomic_store(&segment->control->open, true);
        weft_eventcount_notify(&segment->control->eventcount);
    }
    return status;
}

static weft_status attempt(weft_bootstrap *self)
{
    weft_status status = WEFT_OK;
    int fd;

    WEFT_TRY(weft_unix_connect(&self->config.key, &fd));
    if (fd >= 0) {
        status = join(self, fd);
        weft_fd_close(fd);
        return self->local->segment ? await_open(self) : status;
    }
    if (self->config.failure.status == WEFT_OK)
        status = try_as_root(self);
    if (self->local->segment)
        return status;
    weft_bootstrap_set_failure(self, status); /* a later root may still be told */
    return WEFT_OK;
}

static weft_status explain(weft_bootstrap *self, const char *last_error)
{
    (void)self, (void)last_error;
    return weft_fail(WEFT_ERR_TIMEOUT,
                     "%s: the process at the group's address does not admit this rank",
                     weft_last_error());
}

weft_status weft_local_bootstrap_run(const weft_group_config *config, weft_monitor *monitor)
{
    weft_segment *segment;

    if (config->size > WEFT_MAX_LOCAL_RANKS)
        return weft_fail(WEFT_ERR_RESOURCE,
                         "the group has %d ranks on this host, but a host may "
                         "have at most %d: use more hosts",
                         config->size, WEFT_MAX_LOCAL_RANKS);
    if (config->size > 1)
        return weft_bootstrap_run(&(weft_bootstrap){*config, monitor, &monitor->local, -1}, false,
                                  attempt, explain);
    WEFT_TRY(weft_error_raise(&config->failure));
    WEFT_TRY(create_segment(config, &segment));
    weft_local_monitor_enter(&monitor->local, segment);
    return WEFT_OK;
}
