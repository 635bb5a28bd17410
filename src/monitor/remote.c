#include "monitor/remote.h"

#include "base/process.h"
#include "base/wait.h"
#include "call/diagnostics.h"
#include "monitor/connection.h"
#include "transport/transport.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* A line may end for other reasons than a death, so it is dialled again. The rank is gone if
     * that is refused, or if what answers at its port hangs up this often. */
    MOST_HANG_UPS = 3,
    REDIAL_MS = 100, /* after the network has failed a line */
    FIRST_ANSWER_MS = 500,
    SILENCE_MS = 500, /* after which a rank that leaves a question open is silent */
    ANSWER_LIFE_MS = 1000,
};

#define VANISHED "died, exited or destroyed its group"

typedef enum note_kind {
    HELLO, /* opens a line; both carry the sender's address */
    WELCOME,
    QUESTION,
    ANSWER,  /* with an `answer` */
    FAILURE, /* of another group of the sender's, with its text; without, the sender has gone on */
    CLOSING, /* the sender makes no more calls */
    GOODBYE, /* the sender has destroyed its group */
    DEATH,   /* of the rank `value`, with the text of its FAILURE if it had one */
    BREAK,   /* with the weft_error */
    SEEK,    /* the meeting `value`, on a line of its own */
    FOUND,   /* at the port `value` */
} note_kind;

typedef struct answer {
    weft_report report;
    weft_chain chain; /* as far as it is in use */
} answer;

_Static_assert(sizeof(answer) <= WEFT_TRANSPORT_ADDRESS_BYTES, "a note holds it");

typedef struct peer {
    atomic_bool is_met;
    _Atomic(void *) address; /* one that has no wire has none */
    _Atomic(const char *) exit_reason;
    _Atomic uint64_t gone_since, closing_since;
    _Atomic(weft_line *) line; /* one of those that it has */

    int hang_ups;
    uint64_t next_dial;
    uint64_t asked_at, reported_for; /* of the open question, or 0; and of the answered one */
    uint64_t silent_since;           /* when a report was first wanted in vain, or 0 */
    uint64_t answered_at;
    weft_report report;
    void *chain; /* from the last answer */
    size_t chain_bytes;
    char *failure; /* or NULL */
} peer;

struct weft_remote_monitor {
    weft_remote_monitor_setup setup;
    atomic_bool broken;
    atomic_int first_dead;
    _Atomic uint64_t last_call, sequence;
    weft_node node;
    weft_chain_slot slot;

    weft_lines lines; /* its lock guards the rest, and writing to the peers */
    weft_error cause;
    weft_signpost *signs;
    peer peers[];
};

/* ---- Notes, in and out. These functions need the lock. */

static void tell(weft_line *line, note_kind kind, uint64_t value, const void *payload, size_t bytes)
{
    weft_line_write(line, (weft_note){.kind = kind, .bytes = (uint32_t)bytes, .value = value},
                    payload);
}

static void tell_all(weft_remote_monitor *self, note_kind kind, uint64_t value, const void *payload,
                     size_t bytes)
{
    for (weft_line *line = self->lines.first; line; line = line->next)
        if (line->rank >= 0 && weft_handshake_is_done(&line->handshake))
            tell(line, kind, value, payload, bytes);
}

static void introduce(weft_remote_monitor *self, weft_line *line, note_kind kind)
{
    const int rank = self->setup.rank;
    tell(line, kind, (uint64_t)rank, self->peers[rank].address, self->setup.address_bytes);
}

/* Tells `line`, or if that is NULL all lines, whether another group of this rank's has failed. */
static void tell_failure(weft_remote_monitor *self, weft_line *line)
{
    weft_text failure;

    weft_slot_read_failure(&self->slot, self->last_call, failure.chars);
    if (!line)
        tell_all(self, FAILURE, 0, failure.chars, strlen(failure.chars));
    else if (failure.chars[0] != '\0')
        tell(line, FAILURE, 0, failure.chars, strlen(failure.chars));
}

static void take_failure(peer *other, const char *text, size_t bytes)
{
    free(other->failure);
    other->failure = bytes > 0 ? strndup(text, bytes) : NULL;
}

static void tell_answer(weft_remote_monitor *self, weft_line *line)
{
    answer own;

    own.report = (weft_report){self->last_call, self->sequence};
    weft_slot_read_chain(&self->slot, self->setup.job_ranks[self->setup.rank], own.report.last_call,
                         &own.chain);
    tell(line, ANSWER, 0, &own, offsetof(answer, chain) + weft_chain_bytes(&own.chain));
}

static void take_answer(peer *other, const char *payload, size_t bytes)
{
    memcpy(&other->report, payload, sizeof other->report);
    other->reported_for = other->asked_at;
    other->answered_at = weft_now();
    other->asked_at = other->silent_since = 0;
    free(other->chain);
    other->chain = malloc(bytes - offsetof(answer, chain));
    other->chain_bytes = other->chain ? bytes - offsetof(answer, chain) : 0;
    if (other->chain)
        memcpy(other->chain, payload + offsetof(answer, chain), other->chain_bytes);
}

static void set_fate(weft_remote_monitor *self, int rank, const char *exit_reason)
{
    peer *gone = &self->peers[rank];

    if (rank == self->setup.rank || gone->exit_reason)
        return;
    gone->exit_reason = exit_reason;
    gone->gone_since = weft_now();
}

/* Only the first death spreads: a job's ranks may all exit without a word, at its end. */
static void learn_of_death(weft_remote_monitor *self, int rank)
{
    set_fate(self, rank, WEFT_DIED);
    if (self->first_dead < 0 && rank != self->setup.rank) {
        const char *failure = self->peers[rank].failure;
        self->first_dead = rank;
        tell_all(self, DEATH, (uint64_t)rank, failure, failure ? strlen(failure) : 0);
    }
}

static void take_cause(weft_remote_monitor *self, const weft_error *cause)
{
    if (self->broken)
        return;
    self->cause = (weft_error){cause->status};
    strncpy(self->cause.message, cause->message, sizeof self->cause.message);
    self->cause.message[sizeof self->cause.message - 1] = '\0';
    /* The others first: once a caller has the error, it may end the process. */
    tell_all(self, BREAK, 0, &self->cause, sizeof self->cause);
    self->broken = true;
    self->setup.on_news(self->setup.context, &self->cause);
}

/* One that had a line would have said goodbye on it. */
static void conclude_gone(weft_remote_monitor *self, int rank)
{
    if (self->peers[rank].is_met)
        learn_of_death(self, rank);
    else
        set_fate(self, rank, VANISHED);
}

static void dial(weft_remote_monitor *self, int rank)
{
    peer *other = &self->peers[rank];

    if (other->line || other->exit_reason || rank == self->setup.rank ||
        weft_now() < other->next_dial)
        return;
    other->line = weft_line_dial(&self->lines, &self->setup.infos[rank].address, rank);
    if (!other->line && errno == ECONNREFUSED)
        conclude_gone(self, rank);
    else if (!other->line)
        other->next_dial = weft_after(weft_now(), REDIAL_MS);
}

static void on_connected(void *context, weft_line *line)
{
    introduce(context, line, HELLO);
}

static void meet(weft_remote_monitor *self, weft_line *line, const weft_note *note,
                 const char *address)
{
    peer *other = &self->peers[note->value];

    line->rank = (int)note->value;
    line->is_known = true;
    other->hang_ups = 0;
    other->silent_since = 0;
    if (!other->line)
        other->line = line;
    if (note->kind == HELLO)
        introduce(self, line, WELCOME);
    if (self->broken)
        tell(line, BREAK, 0, &self->cause, sizeof self->cause);
    tell_failure(self, line);
    if (self->peers[self->setup.rank].closing_since != WEFT_NEVER)
        tell(line, CLOSING, 0, NULL, 0);

    void *copy = other->address || note->bytes == 0 ? NULL : malloc(note->bytes);
    if (copy)
        other->address = memcpy(copy, address, note->bytes);
    other->is_met = true;
    self->setup.on_news(self->setup.context, NULL);
}

static void answer_seeker(weft_remote_monitor *self, weft_line *line)
{
    for (const weft_signpost *sign = self->signs; sign && line->is_seeking; sign = sign->next) {
        line->is_seeking = sign->meeting != line->sought;
        if (!line->is_seeking)
            tell(line, FOUND, (uint64_t)sign->port, NULL, 0);
    }
}

static void on_note(void *context, weft_line *line, const weft_note *note, const char *payload)
{
    weft_remote_monitor *self = context;
    const bool names_a_rank = note->value < (uint64_t)self->setup.size;

    if ((note->kind == HELLO || note->kind == WELCOME) && names_a_rank) {
        meet(self, line, note, payload);
    } else if (note->kind == SEEK) {
        line->is_seeking = true;
        line->sought = note->value;
        answer_seeker(self, line);
    } else if (!line->is_known) {
        return;
    } else if (note->kind == QUESTION) {
        tell_answer(self, line);
    } else if (note->kind == ANSWER && note->bytes > offsetof(answer, chain)) {
        take_answer(&self->peers[line->rank], payload, note->bytes);
    } else if (note->kind == FAILURE) {
        take_failure(&self->peers[line->rank], payload, note->bytes);
    } else if (note->kind == CLOSING) {
        self->peers[line->rank].closing_since = weft_now();
    } else if (note->kind == GOODBYE) {
        set_fate(self, line->rank, WEFT_DESTROYED);
    } else if (note->kind == DEATH && names_a_rank) {
        if (note->bytes > 0)
            take_failure(&self->peers[note->value], payload, note->bytes);
        learn_of_death(self, (int)note->value);
    } else if (note->kind == BREAK && note->bytes == sizeof(weft_error)) {
        weft_error cause;
        take_cause(self, memcpy(&cause, payload, sizeof cause));
    }
}

static void on_end(void *context, weft_line *line, int code)
{
    weft_remote_monitor *self = context;

    if (line->rank < 0 || self->peers[line->rank].line != line)
        return;
    peer *other = &self->peers[line->rank];
    const bool hung_up = code == ECONNRESET || code == EPIPE || code == EPROTO;

    other->line = NULL;
    other->asked_at = 0;
    if (code == ECONNREFUSED || (hung_up && !line->is_known && ++other->hang_ups == MOST_HANG_UPS))
        conclude_gone(self, line->rank);
    else if (hung_up)
        dial(self, line->rank);
    else
        other->next_dial = weft_after(weft_now(), REDIAL_MS);
}

/* ---- What is known of the other ranks */

/* Dials `rank` if it has no line. */
static peer *follow(weft_remote_monitor *self, int rank)
{
    peer *other = &self->peers[rank];

    if (!other->line && !other->exit_reason && rank != self->setup.rank) {
        pthread_mutex_lock(&self->lines.lock);
        dial(self, rank);
        pthread_mutex_unlock(&self->lines.lock);
    }
    return other;
}

const void *weft_remote_monitor_address(weft_remote_monitor *monitor, int rank)
{
    return follow(monitor, rank)->address;
}

uint64_t weft_remote_monitor_gone_since(weft_remote_monitor *monitor, int rank)
{
    return follow(monitor, rank)->gone_since;
}

uint64_t weft_remote_monitor_closing_since(weft_remote_monitor *monitor, int rank)
{
    return follow(monitor, rank)->closing_since;
}

const char *weft_remote_monitor_exit_reason(weft_remote_monitor *monitor, int rank)
{
    return follow(monitor, rank)->exit_reason;
}

bool weft_remote_monitor_knows(weft_remote_monitor *monitor, int rank)
{
    const peer *other = follow(monitor, rank);
    return other->is_met || other->exit_reason || rank == monitor->setup.rank;
}

typedef struct inquiry {
    weft_remote_monitor *monitor;
    int rank;
} inquiry;

/* A line that has just ended is being dialled again, which will tell. */
static weft_poll poll_inquiry(void *context)
{
    const inquiry *self = context;
    const peer *other = follow(self->monitor, self->rank);

    weft_remote_monitor_catch_up(self->monitor);
    pthread_mutex_lock(&self->monitor->lines.lock);
    const weft_line *line = other->line;
    const bool is_settled = other->exit_reason || !line || line->is_known;
    pthread_mutex_unlock(&self->monitor->lines.lock);
    return is_settled ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

bool weft_remote_monitor_is_gone(weft_remote_monitor *monitor, int rank)
{
    weft_error kept;

    weft_error_keep(&kept, WEFT_ERR_SYSTEM); /* a timeout here is nobody's error */
    weft_wait(&(weft_waiter){.poll = poll_inquiry,
                             .context = &(inquiry){monitor, rank},
                             .timeout_ms = FIRST_ANSWER_MS,
                             .uninterruptible = true});
    weft_error_raise(&kept);
    return monitor->peers[rank].exit_reason != NULL;
}

int weft_remote_monitor_first_dead(const weft_remote_monitor *monitor)
{
    return monitor->first_dead;
}

void weft_remote_monitor_catch_up(weft_remote_monitor *monitor)
{
    weft_lines_serve(&monitor->lines);
}

bool weft_remote_monitor_is_broken(const weft_remote_monitor *monitor)
{
    return atomic_load_explicit(&monitor->broken, memory_order_acquire);
}

weft_status weft_remote_monitor_check(weft_remote_monitor *monitor)
{
    if (!weft_remote_monitor_is_broken(monitor))
        return WEFT_OK;
    /* Not when the cause comes: that holds the lines' lock, and this takes other groups' lines'. */
    weft_node_publish_failure(&monitor->node, monitor->cause.message);
    return weft_error_raise(&monitor->cause);
}

weft_status weft_remote_monitor_break(weft_remote_monitor *monitor, weft_status status)
{
    weft_error cause;

    weft_error_keep(&cause, status);
    weft_remote_monitor_catch_up(monitor); /* another rank may have been first */
    pthread_mutex_lock(&monitor->lines.lock);
    take_cause(monitor, &cause);
    pthread_mutex_unlock(&monitor->lines.lock);
    return weft_remote_monitor_check(monitor);
}

static void announce_failure(void *state)
{
    weft_remote_monitor *self = state;

    pthread_mutex_lock(&self->lines.lock);
    tell_failure(self, NULL);
    pthread_mutex_unlock(&self->lines.lock);
}

void weft_remote_monitor_note_call(weft_remote_monitor *monitor, weft_call_kind kind,
                                   uint64_t sequence)
{
    const uint64_t previous = atomic_load_explicit(&monitor->last_call, memory_order_relaxed);

    atomic_store_explicit(&monitor->last_call, weft_last_call(kind, sequence),
                          memory_order_relaxed);
    if (sequence != 0)
        atomic_store_explicit(&monitor->sequence, sequence, memory_order_relaxed);
    if (previous & WEFT_FAILED_SINCE)
        announce_failure(monitor);
}

bool weft_remote_monitor_report(weft_remote_monitor *monitor, int rank, uint64_t since,
                                weft_report *report)
{
    peer *other = follow(monitor, rank);
    const bool is_self = rank == monitor->setup.rank;

    pthread_mutex_lock(&monitor->lines.lock);
    weft_line *line = other->line;
    const bool fresh = is_self || other->reported_for >= since;
    *report = is_self ? (weft_report){monitor->last_call, monitor->sequence} : other->report;
    if (!fresh && other->silent_since == 0)
        other->silent_since = weft_now();
    /* One question at a time, so that a stopped rank's line never fills. */
    if (!fresh && other->asked_at == 0 && line && line->is_known) {
        other->asked_at = weft_now();
        tell(line, QUESTION, 0, NULL, 0);
    }
    pthread_mutex_unlock(&monitor->lines.lock);
    return fresh;
}

/* Gives the last answer, and asks for the next. */
static void inspect(void *state, int rank, weft_chain *chain)
{
    weft_remote_monitor *self = state;
    const peer *other = &self->peers[rank];
    const int job_rank = self->setup.job_ranks[rank];
    const uint64_t now = weft_now();

    weft_remote_monitor_report(self, rank, now, &(weft_report){0});
    pthread_mutex_lock(&self->lines.lock);
    if (other->exit_reason) {
        weft_chain_start(chain, job_rank, WEFT_END_GONE);
        snprintf(chain->failure, sizeof chain->failure, "%s", other->failure ? other->failure : "");
    } else if (other->silent_since != 0 && now >= weft_after(other->silent_since, SILENCE_MS)) {
        weft_chain_start(chain, job_rank, WEFT_END_SILENT);
    } else if (now >= weft_after(other->answered_at, ANSWER_LIFE_MS) ||
               !weft_chain_parse(chain, other->chain, other->chain_bytes)) {
        weft_chain_start(chain, job_rank, WEFT_END_UNKNOWN);
    }
    pthread_mutex_unlock(&self->lines.lock);
}

weft_node *weft_remote_monitor_node(weft_remote_monitor *monitor)
{
    return &monitor->node;
}

/* ---- The way to a subgroup's meeting */

void weft_remote_monitor_post(weft_remote_monitor *monitor, weft_signpost *sign)
{
    pthread_mutex_lock(&monitor->lines.lock);
    sign->next = monitor->signs;
    monitor->signs = sign;
    for (weft_line *line = monitor->lines.first; line; line = line->next)
        answer_seeker(monitor, line);
    pthread_mutex_unlock(&monitor->lines.lock);
}

void weft_remote_monitor_remove(weft_remote_monitor *monitor, weft_signpost *sign)
{
    weft_signpost **link = &monitor->signs;

    pthread_mutex_lock(&monitor->lines.lock);
    while (*link != sign)
        link = &(*link)->next;
    *link = sign->next;
    pthread_mutex_unlock(&monitor->lines.lock);
}

typedef struct search {
    weft_remote_monitor *monitor;
    int rank;
    weft_tcp_wait how;
    weft_secret secret;
    weft_note question, answer;
    weft_error outcome;
} search;

static weft_poll poll_search(void *context)
{
    search *self = context;
    weft_tcp_wait line = self->how;
    weft_status status = WEFT_ERR_PEER_LOST;

    line.fd = weft_tcp_connect(&self->monitor->setup.infos[self->rank].address);
    if (line.fd >= 0)
        status = weft_handshake_run(&self->secret, &line);
    else if (errno == EMFILE || errno == ENFILE)
        status = weft_fail_errno("cannot reach the other ranks");
    if (status == WEFT_ERR_REFUSED) /* another process has the rank's port now */
        status = WEFT_ERR_PEER_LOST;
    if (status == WEFT_OK)
        status = weft_tcp_send(&line, &self->question, sizeof self->question);
    if (status == WEFT_OK)
        status = weft_tcp_receive(&line, &self->answer, sizeof self->answer);
    weft_fd_close(line.fd);
    weft_error_keep(&self->outcome, status);
    return status != WEFT_ERR_PEER_LOST ||
                   weft_remote_monitor_exit_reason(self->monitor, self->rank)
               ? WEFT_POLL_DONE
               : WEFT_POLL_IDLE;
}

weft_status weft_remote_monitor_seek(weft_remote_monitor *monitor, int rank, uint64_t meeting,
                                     weft_tcp_wait how, weft_sockaddr *address)
{
    search self = {monitor, rank, how, .question = {SEEK, 0, meeting}};

    WEFT_TRY(weft_handshake_secret(&monitor->setup.secret, &monitor->setup.infos[rank].address,
                                   &self.secret));
    WEFT_TRY(weft_wait(&(weft_waiter){
        .poll = poll_search, .context = &self, .timeout_ms = weft_timeout_until(how.deadline)}));
    *address = weft_sockaddr_at(monitor->setup.infos[rank].address, (int)self.answer.value);
    return weft_error_raise(&self.outcome);
}

/* ---- Starting and stopping */

static void discard(weft_remote_monitor *self)
{
    for (int rank = 0; rank < self->setup.size; rank++) {
        free(self->peers[rank].address);
        free(self->peers[rank].chain);
        free(self->peers[rank].failure);
    }
    free(self);
}

weft_status weft_remote_monitor_start(const weft_remote_monitor_setup *setup,
                                      weft_remote_monitor **monitor)
{
    weft_remote_monitor *self =
        weft_calloc(sizeof *self + (size_t)setup->size * sizeof(peer), "a group");
    void *address = self ? weft_calloc(setup->address_bytes + 1, "a group") : NULL;

    if (!address) {
        free(self);
        weft_fd_close(setup->listener);
        return WEFT_ERR_RESOURCE;
    }
    self->setup = *setup;
    self->first_dead = -1;
    for (int rank = 0; rank < setup->size; rank++)
        self->peers[rank].gone_since = self->peers[rank].closing_since = WEFT_NEVER;
    self->peers[setup->rank].address = memcpy(address, setup->address, setup->address_bytes);
    self->lines = (weft_lines){.secret = setup->secret,
                               .listener = setup->listener,
                               .address = setup->infos[setup->rank].address,
                               .on_connected = on_connected,
                               .on_note = on_note,
                               .on_end = on_end,
                               .context = self};

    const weft_status status = weft_lines_start(&self->lines);
    if (status != WEFT_OK) {
        discard(self);
        return status;
    }
    weft_node_add(&self->node, &(weft_node_setup){.owner = setup->owner,
                                                  .group = setup->id,
                                                  .rank = setup->rank,
                                                  .size = setup->size,
                                                  .job_ranks = setup->job_ranks,
                                                  .slot = &self->slot,
                                                  .last_call = &self->last_call,
                                                  .inspect = inspect,
                                                  .on_failure = announce_failure,
                                                  .state = self});
    for (int distance = 1; distance < setup->size; distance *= 2)
        follow(self, (setup->rank + distance) % setup->size);
    *monitor = self;
    return WEFT_OK;
}

void weft_remote_monitor_announce_closing(weft_remote_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lines.lock);
    monitor->peers[monitor->setup.rank].closing_since = weft_now();
    tell_all(monitor, CLOSING, 0, NULL, 0);
    pthread_mutex_unlock(&monitor->lines.lock);
}

void weft_remote_monitor_stop(weft_remote_monitor *monitor)
{
    weft_node_remove(&monitor->node);
    weft_lines_stop(&monitor->lines);
    tell_all(monitor, GOODBYE, 0, NULL, 0);
    weft_lines_close(&monitor->lines);
    discard(monitor);
}
