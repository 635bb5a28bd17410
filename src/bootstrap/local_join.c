#include "bootstrap/local_join.h"

#include "base/process.h"
#include "net/unix_socket.h"

typedef struct guest {
    const weft_group_config *config;
    weft_local_monitor *monitor;
    weft_join_request request;
    struct pollfd host;
    weft_error answer;
    weft_arrival arrival;
    int memory;
    uint64_t give_up_at; /* set with `greeting.failure` */
    weft_error outcome;
} guest;

static bool is_absent(const void *monitor, int rank)
{
    return atomic_load(&((const weft_local_monitor *)monitor)->control->members[rank].state) ==
           WEFT_ABSENT;
}

weft_status weft_meeting_create_segment(const weft_group_config *config, weft_segment **segment)
{
    weft_secret secret;

    WEFT_TRY(weft_random(&secret, sizeof secret));
    WEFT_TRY(weft_segment_create(config->rank, config->size, segment));
    (*segment)->control->secret = secret;
    return WEFT_OK;
}

weft_status weft_meeting_watch(weft_local_monitor *monitor)
{
    for (int rank = 0; rank < monitor->size; rank++)
        if (weft_local_monitor_is_gone(monitor, rank) && !atomic_load(&monitor->control->open))
            return weft_local_monitor_lose(monitor, rank, "start-up");
    if (monitor->node)
        weft_node_publish_wait(monitor->node, WEFT_IN_COLLECTIVE, (weft_hop){0}, is_absent,
                               monitor);
    return WEFT_OK;
}

weft_status weft_meeting_give_up(const weft_group_config *config, weft_local_monitor *monitor,
                                 weft_status status)
{
    return weft_local_monitor_give_up(monitor, status, "start-up", config->timeout_ms, is_absent,
                                      monitor);
}

static weft_poll poll_open(void *context)
{
    const weft_local_monitor *monitor = context;
    const bool over = atomic_load(&monitor->control->open) || weft_local_monitor_is_broken(monitor);
    return over ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status watch_open(void *monitor)
{
    return weft_meeting_watch(monitor);
}

static weft_status await_opening(const weft_group_config *config, weft_local_monitor *monitor)
{
    const weft_status status = weft_wait(&(weft_waiter){.poll = poll_open,
                                                        .watch = watch_open,
                                                        .context = monitor,
                                                        .eventcount = &monitor->control->eventcount,
                                                        .timeout_ms = config->timeout_ms});

    if (status != WEFT_OK)
        return weft_meeting_give_up(config, monitor, status);
    return atomic_load(&monitor->control->open) ? WEFT_OK : weft_local_monitor_check(monitor);
}

static void carry_failure(guest *self, weft_status status)
{
    if (self->request.failure.status != WEFT_OK)
        return;
    weft_error_keep(&self->request.failure, status);
    self->give_up_at = weft_after(weft_now(), WEFT_REPORT_MS);
}

static weft_poll poll_answer(void *context)
{
    guest *self = context;
    self->arrival =
        weft_unix_receive(self->host.fd, &self->answer, sizeof self->answer, &self->memory);
    return self->arrival == WEFT_NOTHING_YET ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

/* Succeeds without entering if the host hung up, as one does whose meeting is over. */
static weft_status greet(guest *self)
{
    const weft_group_config *config = self->config;
    weft_segment *segment;

    weft_unix_send(self->host.fd, &self->request, sizeof self->request, -1);
    if (self->request.failure.status != WEFT_OK)
        return weft_error_raise(&self->request.failure);

    weft_status status = weft_wait(&(weft_waiter){.poll = poll_answer,
                                                  .context = self,
                                                  .fds = &self->host,
                                                  .fd_count = 1,
                                                  .timeout_ms = config->timeout_ms});
    if (status != WEFT_OK)
        return weft_fail(status, "%s: process %d, which arrived first, has not answered",
                         weft_last_error(), (int)weft_unix_peer(self->host.fd));
    if (self->arrival == WEFT_HUNG_UP)
        return WEFT_OK;
    self->answer.message[sizeof self->answer.message - 1] = '\0';
    WEFT_TRY(weft_error_raise(&self->answer));

    if (self->memory < 0)
        status = weft_fail(WEFT_ERR_RESOURCE, "cannot receive the group's memory: a file "
                                              "descriptor is needed: raise ulimit -n");
    else
        status = weft_segment_attach(self->memory, config->rank, config->size, &segment);
    if (status == WEFT_OK) {
        weft_local_monitor_enter(self->monitor, segment);
    } else {
        carry_failure(self, status);
        weft_unix_send(self->host.fd, &self->request, sizeof self->request, -1);
    }
    return status;
}

/* One try to be a guest, or else the host. */
static weft_status attend(guest *self, bool *over)
{
    WEFT_TRY(weft_unix_connect(&self->config->key, &self->host.fd));
    if (self->host.fd >= 0) {
        const weft_status status = greet(self);
        weft_fd_close(self->host.fd);
        *over = self->monitor->segment != NULL;
        return status == WEFT_OK && *over ? await_opening(self->config, self->monitor) : status;
    }
    if (self->request.failure.status != WEFT_OK)
        return weft_now() < self->give_up_at ? WEFT_OK : weft_error_raise(&self->request.failure);

    const weft_status status = weft_host_meeting(self->config, self->monitor, over);
    if (*over || status == WEFT_OK)
        return status;
    carry_failure(self, status);
    return WEFT_OK;
}

static weft_poll poll_attendance(void *context)
{
    guest *self = context;
    bool over = false;

    weft_error_keep(&self->outcome, attend(self, &over));
    return over || self->outcome.status != WEFT_OK ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status meet_alone(const weft_group_config *config, weft_local_monitor *monitor)
{
    weft_segment *segment;

    WEFT_TRY(weft_error_raise(&config->failure));
    WEFT_TRY(weft_meeting_create_segment(config, &segment));
    weft_local_monitor_enter(monitor, segment);
    return WEFT_OK;
}

weft_status weft_meet(const weft_group_config *config, weft_local_monitor *monitor)
{
    guest self = {.config = config,
                  .monitor = monitor,
                  .host.events = POLLIN,
                  .request = weft_join_request_make(config)};

    if (config->size == 1)
        return meet_alone(config, monitor);
    self.request.secret = config->key.secret;
    if (config->failure.status != WEFT_OK)
        carry_failure(&self, weft_error_raise(&config->failure));

    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_attendance, .context = &self, .timeout_ms = config->timeout_ms});
    if (self.request.failure.status != WEFT_OK && status != WEFT_ERR_INTERRUPTED)
        return weft_error_raise(&self.request.failure);
    if (status == WEFT_ERR_TIMEOUT)
        return weft_fail(status, "%s: the process at the group's address does not admit this rank",
                         weft_last_error());
    return status != WEFT_OK ? status : weft_error_raise(&self.outcome);
}
