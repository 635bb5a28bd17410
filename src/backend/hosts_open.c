/* Opening a group across hosts: the ranks exchange cards, and then each starts its sentinel, its
 * wire, the group of its host and its porter. */
#include "backend/hosts.h"

#include "backend/shm.h"
#include "base/process.h"
#include "bootstrap/join.h"
#include "coll/hier/collectives.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* A meeting, and the interface that its listener is on. */
typedef struct site {
    weft_meeting meeting;
    weft_interface interface;
} site;

static bool asks_for_ucx(const weft_roster *roster)
{
    return roster->backend == weft_backend_ucx.name;
}

static weft_status settle_in(site *self, const char *toward)
{
    const weft_roster *roster = &self->meeting.roster;
    const weft_net *parent = roster->parent;
    weft_card *card = &self->meeting.card;
    /* A rank that cannot join waits for no name. */
    const weft_route route = {toward, roster->failure.status == WEFT_OK ? roster->timeout_ms : 0,
                              roster->spans_networks};

    card->process = weft_process_id();
    weft_cpus_find(&card->cpus);
    if (parent) {
        card->where = parent->cards[parent->rank].where;
        self->interface = parent->interface;
    } else {
        WEFT_TRY(weft_whereabouts_find(roster->label, &card->where));
        WEFT_TRY(weft_interface_for(route, &self->interface));
    }
    card->endpoint = self->interface.address;
    WEFT_TRY(weft_hmac_load(NULL));
    return weft_tcp_listen(&card->endpoint, &self->meeting.listener);
}

/* A failure to listen becomes the roster's, so that the others are told. */
static site *make_site(const weft_roster *roster, const char *toward)
{
    site *self = weft_calloc(sizeof *self, "start-up");

    if (!self)
        return NULL;
    self->meeting.roster = *roster;
    self->meeting.parent = roster->parent ? ((weft_net *)roster->parent)->sentinel : NULL;
    self->meeting.listener = -1;

    const weft_status status = settle_in(self, toward);
    if (roster->failure.status == WEFT_OK)
        weft_error_keep(&self->meeting.roster.failure, status);
    return self;
}

static weft_status close_site(site *self, weft_status status)
{
    weft_fd_close(self->meeting.listener);
    free(self);
    return status;
}

static void on_news(void *context, const weft_error *cause)
{
    weft_net *net = context;

    if (cause && net->shm)
        weft_backend_shm.abort(net->shm, weft_error_raise(cause));
    weft_net_wake(net);
}

static void on_work(void *net)
{
    weft_net_wake(net);
}

static void on_letter(void *net, const weft_label *label, const char *payload, size_t bytes)
{
    weft_office_take(&((weft_net *)net)->office, label, payload, bytes);
}

static weft_net *make_net(const site *place)
{
    const weft_roster *roster = &place->meeting.roster;
    weft_net *net = weft_calloc(sizeof *net, "a group");

    if (!net)
        return NULL;
    net->rank = roster->rank;
    net->size = roster->size;
    net->job_ranks = roster->job_ranks;
    net->kernels = roster->kernels;
    net->interface = place->interface;
    memcpy(net->cards, place->meeting.cards, (size_t)net->size * sizeof *net->cards);
    weft_map_draw(&net->map, net->cards, net->size, asks_for_ucx(roster));
    net->host = net->map.host_of[net->rank];
    net->neighbours = weft_map_count(&net->map, net->host);
    net->is_flat = net->map.hosts == net->size;
    const weft_crowd crowd = weft_cards_crowd(net->cards, net->size, net->rank);
    net->is_crowded = weft_crowd_adapt(&crowd);
    net->depot = (weft_depot){.rank = net->rank,
                              .job_ranks = net->job_ranks,
                              .map = &net->map,
                              .on_letter = on_letter,
                              .on_work = on_work,
                              .context = net};
    weft_net_speak_for_host(net, (uint32_t)place->meeting.id);
    for (int index = 0; index < net->neighbours; index++)
        net->host_job_ranks[index] = net->job_ranks[net->whole.ranks[index]];
    pthread_mutex_init(&net->lock, NULL);
    weft_process_lock();
    net->wake = weft_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    weft_process_unlock();
    return net;
}

static weft_status equip(weft_net *net, const weft_secret *secret)
{
    weft_secret token;

    if (net->wake < 0)
        return weft_fail_errno("cannot wait for the network");
    if (!(net->turn.records = weft_calloc(weft_records_bytes(&net->map), "a group's headers")))
        return WEFT_ERR_RESOURCE;
    WEFT_TRY(weft_office_open(&net->office, &net->depot));
    WEFT_TRY(weft_hmac(secret, "wire", "", 0, &token));
    WEFT_TRY(weft_depot_open(&net->depot, &net->interface, token.words[0]));
    weft_hosts_enrol(net);
    return WEFT_OK;
}

static weft_status start_sentinel(weft_net *net, weft_meeting *meeting)
{
    weft_sentinel_setup setup = {net->rank,
                                 net->size,
                                 meeting->secret,
                                 net->cards,
                                 meeting->listener,
                                 .address = "",
                                 .job_ranks = net->job_ranks,
                                 .owner = meeting->roster.owner,
                                 .id = net->whole.id,
                                 .on_news = on_news,
                                 .context = net};

    if (net->depot.wire)
        setup.address = weft_wire_address(net->depot.wire, &setup.address_bytes);
    meeting->listener = -1;
    WEFT_TRY(weft_sentinel_start(&setup, &net->sentinel));
    net->depot.sentinel = net->sentinel;
    return WEFT_OK;
}

static weft_poll poll_lines(void *context)
{
    weft_net *net = context;
    bool all = true;

    for (int distance = 1; distance < net->size; distance *= 2)
        all &= weft_sentinel_knows(net->sentinel, (net->rank + distance) % net->size);
    return all ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* Without lines this rank's news reaches nobody. The barrier finds ranks that never answer. */
static void await_lines(weft_net *net, uint64_t timeout_ms)
{
    enum { MOST_MS = 3000 };

    weft_wait(&(weft_waiter){.poll = poll_lines,
                             .context = net,
                             .bell = &net->bell,
                             .timeout_ms = weft_min(timeout_ms, MOST_MS),
                             .uninterruptible = true});
}

static bool is_neighbour_gone(const void *context, int index)
{
    const weft_net *net = context;
    return weft_sentinel_fate(net->sentinel, net->whole.ranks[index]) != NULL;
}

static weft_status check_whole(const void *net)
{
    return weft_sentinel_check(((const weft_net *)net)->sentinel);
}

static weft_status open_host(weft_net *net, const weft_meeting *meeting)
{
    weft_membership part;

    WEFT_TRY(weft_shm_open(
        &(weft_roster){.rank = net->map.index_of[net->rank],
                       .size = net->neighbours,
                       .key = {weft_hash(meeting->id, (uint64_t)net->host), meeting->secret},
                       .job_ranks = net->host_job_ranks,
                       .owner = meeting->roster.owner,
                       .timeout_ms = meeting->roster.timeout_ms,
                       .kernels = net->kernels,
                       .is_gone = is_neighbour_gone,
                       .watch = check_whole,
                       .context = net,
                       .whole = &net->whole},
        &part));
    net->shm = net->depot.shm = part.state;
    /* The news of an earlier break has passed it by. */
    const weft_status status = weft_sentinel_check(net->sentinel);
    return status == WEFT_OK ? WEFT_OK : weft_backend_shm.abort(net->shm, status);
}

/* Tells the others, unless the group is broken already, and keeps this rank's own error. */
static weft_status withdraw(weft_net *net, weft_status status)
{
    weft_error own;

    weft_error_keep(&own, status);
    weft_sentinel_break(net->sentinel,
                        weft_fail(WEFT_ERR_REFUSED, "%s cannot join: %s",
                                  weft_rank_name(net->job_ranks, net->rank).chars, own.message));
    return weft_error_raise(&own);
}

static weft_status start(weft_net *net, weft_meeting *meeting)
{
    const uint64_t timeout_ms = meeting->roster.timeout_ms;
    weft_error own;

    weft_error_keep(&own, equip(net, &meeting->secret));
    WEFT_TRY(start_sentinel(net, meeting));
    await_lines(net, timeout_ms);

    weft_status status = weft_error_raise(&own);
    if (status == WEFT_OK)
        status = open_host(net, meeting);
    if (status == WEFT_OK)
        status = weft_porter_start(net);
    if (status != WEFT_OK)
        return withdraw(net, status);
    /* This connects the leaders, and shows that UCX reaches them. */
    return weft_hosts_run(net, &(weft_call){WEFT_CALL_BARRIER, .timeout_ms = timeout_ms});
}

static weft_status open_net(site *place, weft_membership *membership)
{
    weft_net *net = make_net(place);
    const weft_status status = net ? start(net, &place->meeting) : WEFT_ERR_RESOURCE;

    if (status == WEFT_OK) {
        *membership = (weft_membership){asks_for_ucx(&place->meeting.roster) ? &weft_backend_ucx
                                                                             : &weft_backend_hosts,
                                        net, place->meeting.id, place->meeting.secret};
    } else if (net) {
        weft_hosts_leave(net);
        weft_hosts_close(net);
    }
    return status;
}

/* Whether `ranks` (NULL: all) need no network. */
static bool share_a_host(const weft_roster *roster, const weft_card *cards, const int *ranks)
{
    for (int i = 1; i < roster->size; i++)
        if (cards[ranks ? ranks[i] : i].where.host != cards[ranks ? ranks[0] : 0].where.host)
            return false;
    return !asks_for_ucx(roster);
}

weft_status weft_hosts_open(const weft_roster *roster, weft_membership *membership)
{
    const weft_net *parent = roster->parent;

    if (parent && share_a_host(roster, parent->cards, roster->parent_ranks))
        return weft_shm_open(roster, membership);
    if (roster->no_secret)
        WEFT_TRY(weft_error_raise(roster->no_secret));

    site *place = make_site(roster, roster->toward);
    if (!place)
        return WEFT_ERR_RESOURCE;
    weft_status status = weft_meet_across_hosts(&place->meeting);
    if (status == WEFT_OK && share_a_host(roster, place->meeting.cards, NULL)) {
        weft_roster local = *roster;
        local.key = (weft_key){place->meeting.id, place->meeting.secret};
        status = weft_shm_open(&local, membership);
    } else if (status == WEFT_OK) {
        status = open_net(place, membership);
    }
    return close_site(place, status);
}

static weft_status exchange_cards(site *place, const weft_roster *roster, void *shm)
{
    weft_call call = {WEFT_CALL_ALL_GATHER, WEFT_BYTES, .count = sizeof(weft_card),
                      .timeout_ms = roster->timeout_ms};
    weft_error own;
    weft_text refusal = {""};

    weft_error_keep(&own,
                    place ? weft_error_raise(&place->meeting.roster.failure) : WEFT_ERR_RESOURCE);
    if (place && own.status == WEFT_OK) {
        call.src = (const char *)&place->meeting.card;
        call.dst = (char *)place->meeting.cards;
        return weft_backend_shm.run(shm, &call);
    }
    weft_text_add(&refusal, "to join: %s", own.message);
    call.kind = WEFT_CALL_REFUSED;
    call.refusal = refusal.chars;
    weft_backend_shm.run(shm, &call);
    return weft_error_raise(&own);
}

weft_status weft_hosts_open_instead(const weft_roster *roster, weft_membership *membership)
{
    site *place = make_site(roster, "127.0.0.1");
    void *shm = membership->state;
    const weft_status status = exchange_cards(place, roster, shm);

    if (status == WEFT_OK && share_a_host(roster, place->meeting.cards, NULL))
        return close_site(place, WEFT_OK);
    weft_backend_shm.leave(shm);
    weft_backend_shm.close(shm);
    if (!place)
        return status;
    place->meeting.id = weft_hash(roster->key.address, membership->id);
    place->meeting.secret = membership->secret;
    return close_site(place, status == WEFT_OK ? open_net(place, membership) : status);
}
