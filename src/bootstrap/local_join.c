#include "bootstrap/local_join.h"

#include "base/process.h"
#include "net/unix_socket.h"

typedef struct guest {
    const weft_roster *roster;
    weft_peers *peers;
    weft_greeting greeting;
    struct pollfd host;
    weft_error answer;
    weft_arrival arrival;
    int memory;
    uint64_t give_up_at; /* set with `greeting.failure` */
    weft_error outcome;
} guest;

static bool is_absent(const void *peers, int rank)
{
    return atomic_load(&((const weft_peers *)peers)->commons->members[rank].presence) ==
           WEFT_ABSENT;
}

weft_status weft_meeting_create_segment(const weft_roster *roster, weft_segment **segment)
{
    weft_secret secret;

    WEFT_TRY(weft_random(&secret, sizeof secret));
    WEFT_TRY(weft_segment_create(roster->rank, roster->size, segment));
    (*segment)->commons->secret = secret;
    return WEFT_OK;
}

weft_status weft_meeting_watch(weft_peers *peers)
{
    for (int rank = 0; rank < peers->size; rank++)
        if (weft_peers_is_gone(peers, rank) && !atomic_load(&peers->commons->open))
            return weft_peers_lose(peers, rank, "start-up");
    if (peers->node)
        weft_node_publish_wait(peers->node, WEFT_IN_COLLECTIVE, (weft_hop){0}, is_absent, peers);
    return WEFT_OK;
}

weft_status weft_meeting_give_up(const weft_roster *roster, weft_peers *peers, weft_status status)
{
    return weft_peers_give_up(peers, status, "start-up", roster->timeout_ms, is_absent, peers);
}

static weft_poll poll_open(void *context)
{
    const weft_peers *peers = context;
    const bool over = atomic_load(&peers->commons->open) || weft_peers_broken(peers);
    return over ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status watch_open(void *peers)
{
    return weft_meeting_watch(peers);
}

static weft_status await_opening(const weft_roster *roster, weft_peers *peers)
{
    const weft_status status = weft_wait(&(weft_waiter){.poll = poll_open,
                                                        .watch = watch_open,
                                                        .context = peers,
                                                        .bell = &peers->commons->bell,
                                                        .timeout_ms = roster->timeout_ms});

    if (status != WEFT_OK)
        return weft_meeting_give_up(roster, peers, status);
    return atomic_load(&peers->commons->open) ? WEFT_OK : weft_peers_check(peers);
}

static void carry_failure(guest *self, weft_status status)
{
    if (self->greeting.failure.status != WEFT_OK)
        return;
    weft_error_keep(&self->greeting.failure, status);
    self->give_up_at = weft_after(weft_now(), WEFT_COURTESY_MS);
}

static weft_poll poll_answer(void *context)
{
    guest *self = context;
    self->arrival =
        weft_socket_receive(self->host.fd, &self->answer, sizeof self->answer, &self->memory);
    return self->arrival == WEFT_NOTHING_YET ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

/* Succeeds without entering if the host hung up, as one does whose meeting is over. */
static weft_status greet(guest *self)
{
    const weft_roster *roster = self->roster;
    weft_segment *segment;

    weft_socket_send(self->host.fd, &self->greeting, sizeof self->greeting, -1);
    if (self->greeting.failure.status != WEFT_OK)
        return weft_error_raise(&self->greeting.failure);

    weft_status status = weft_wait(&(weft_waiter){.poll = poll_answer,
                                                  .context = self,
                                                  .fds = &self->host,
                                                  .fd_count = 1,
                                                  .timeout_ms = roster->timeout_ms});
    if (status != WEFT_OK)
        return weft_fail(status, "%s: process %d, which arrived first, has not answered",
                         weft_last_error(), (int)weft_socket_peer(self->host.fd));
    if (self->arrival == WEFT_HUNG_UP)
        return WEFT_OK;
    self->answer.message[sizeof self->answer.message - 1] = '\0';
    WEFT_TRY(weft_error_raise(&self->answer));

    if (self->memory < 0)
        status = weft_fail(WEFT_ERR_RESOURCE, "cannot receive the group's memory: a file "
                                              "descriptor is needed: raise ulimit -n");
    else
        status = weft_segment_attach(self->memory, roster->rank, roster->size, &segment);
    if (status == WEFT_OK) {
        weft_peers_enter(self->peers, segment);
    } else {
        carry_failure(self, status);
        weft_socket_send(self->host.fd, &self->greeting, sizeof self->greeting, -1);
    }
    return status;
}

/* One try to be a guest, or else the host. */
static weft_status attend(guest *self, bool *over)
{
    WEFT_TRY(weft_socket_connect(&self->roster->key, &self->host.fd));
    if (self->host.fd >= 0) {
        const weft_status status = greet(self);
        weft_fd_close(self->host.fd);
        *over = self->peers->segment != NULL;
        return status == WEFT_OK && *over ? await_opening(self->roster, self->peers) : status;
    }
    if (self->greeting.failure.status != WEFT_OK)
        return weft_now() < self->give_up_at ? WEFT_OK : weft_error_raise(&self->greeting.failure);

    const weft_status status = weft_host_meeting(self->roster, self->peers, over);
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

static weft_status meet_alone(const weft_roster *roster, weft_peers *peers)
{
    weft_segment *segment;

    WEFT_TRY(weft_error_raise(&roster->failure));
    WEFT_TRY(weft_meeting_create_segment(roster, &segment));
    weft_peers_enter(peers, segment);
    return WEFT_OK;
}

weft_status weft_meet(const weft_roster *roster, weft_peers *peers)
{
    guest self = {.roster = roster,
                  .peers = peers,
                  .host.events = POLLIN,
                  .greeting = weft_greeting_of(roster)};

    if (roster->size == 1)
        return meet_alone(roster, peers);
    self.greeting.secret = roster->key.secret;
    if (roster->failure.status != WEFT_OK)
        carry_failure(&self, weft_error_raise(&roster->failure));

    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_attendance, .context = &self, .timeout_ms = roster->timeout_ms});
    if (self.greeting.failure.status != WEFT_OK && status != WEFT_ERR_INTERRUPTED)
        return weft_error_raise(&self.greeting.failure);
    if (status == WEFT_ERR_TIMEOUT)
        return weft_fail(status, "%s: the process at the group's address does not admit this rank",
                         weft_last_error());
    return status != WEFT_OK ? status : weft_error_raise(&self.outcome);
}
