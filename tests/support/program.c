#include "support/program.h"

#include "base/error.h"
#include "support/cases.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_IN_FLIGHT = 6,
    MOST_COUNT = 40000,
    MOST_MESSAGE_BYTES = 400000,
    MESSAGES = 5,
    STREAMS = 2
};

typedef struct step {
    enum { IDLE, COLLECTIVE, MESSAGING } kind;
    test_case collective;
    weft_p2p_op ops[2 * MESSAGES];
    uint64_t seeds[2 * MESSAGES];
    size_t op_count;
    weft_work *works[2 * MESSAGES];
    weft_stream *stream;
    bool has_failed;

    /* The collective that a callback makes once `collective` has ended. */
    struct follower {
        const program *program; /* NULL: the step has no callback */
        test_case collective;
        bool is_blocking;
        weft_work *work;
        weft_error failure;
        sem_t has_returned;
    } follower;
} step;

typedef struct run {
    const program *program;
    uint64_t own; /* the seed of the choices in which ranks may differ */
    weft_stream *streams[STREAMS];
    weft_error failure;
    step window[MOST_IN_FLIGHT];
} run;

static weft_status report(const program *self, weft_status status)
{
    if (status != WEFT_OK && self->on_failure)
        self->on_failure(self->context, status);
    return status;
}

/* Returns `status`, which is the main thread's. */
static weft_status note(run *self, weft_status status)
{
    if (self->failure.status == WEFT_OK)
        weft_error_keep(&self->failure, status);
    return report(self->program, status);
}

/* One of the first `manners` ways to make a call, of which the first blocks. */
static uint64_t choose_manner(run *self, uint64_t manners)
{
    return self->program->style == PROGRAM_BLOCKING ? 0 : test_random(&self->own, manners);
}

static test_case random_case(run *self, weft_group *group, uint64_t *shared)
{
    test_case made = case_random(group, shared, MOST_COUNT >> self->program->halvings);

    made.in_place = test_random(&self->own, 2) == 1;
    return made;
}

static uint8_t message_byte(uint64_t seed, size_t index)
{
    return (uint8_t)((seed + index * 0x9e3779b97f4a7c15U) >> 56);
}

/* Stream functions. The inputs appear only when the first runs, and the second looks at the result,
 * so a call that starts early or is not waited for gives wrong bytes. */
static weft_status restore_inputs(void *context)
{
    test_case *self = context;
    memcpy(self->memory, self->before, self->bytes);
    return WEFT_OK;
}

static weft_status verify_on_stream(void *context)
{
    case_verify(&((step *)context)->collective);
    ((step *)context)->kind = IDLE;
    return WEFT_OK;
}

static weft_status start_collective(run *owner, step *self, weft_group *group, uint64_t *shared)
{
    const uint64_t manner = choose_manner(owner, 4);

    self->kind = COLLECTIVE;
    self->collective = random_case(owner, group, shared);
    self->collective.stream = self->stream =
        manner >= 2 ? owner->streams[test_random(&owner->own, STREAMS)] : NULL;
    case_prepare(&self->collective);
    if (self->stream) {
        memset(self->collective.memory, 0, self->collective.bytes);
        CHECK_OK(weft_stream_run(self->stream, restore_inputs, &self->collective, NULL));
    }
    WEFT_TRY(case_start(&self->collective, manner % 2 == 1 ? &self->works[0] : NULL));
    if (manner == 3)
        CHECK_OK(weft_stream_wait_for(self->stream, self->works[0]));
    if (self->stream)
        CHECK_OK(weft_stream_run(self->stream, verify_on_stream, self, NULL));
    return WEFT_OK;
}

static void follow(void *context, weft_status status, const char *message)
{
    struct follower *self = context;

    if (status != WEFT_OK) {
        weft_set_error(status, message);
    } else if (self->collective.group) {
        if (self->program->calls_from_callbacks)
            ++*self->program->calls_from_callbacks;
        case_prepare(&self->collective);
        status = case_start(&self->collective, self->is_blocking ? NULL : &self->work);
    }
    weft_error_keep(&self->failure, status);
    report(self->program, status);
    sem_post(&self->has_returned);
}

/* The callback's group may have no rank that lacks the callback. */
static weft_status start_with_callback(run *owner, step *self, weft_group *group, uint64_t *shared)
{
    weft_group *const *groups = owner->program->groups;
    weft_group *next = group == groups[0] ? groups[test_random(shared, PROGRAM_GROUPS)] : group;

    self->kind = COLLECTIVE;
    self->collective = random_case(owner, group, shared);
    case_prepare(&self->collective);
    WEFT_TRY(case_start(&self->collective, &self->works[0]));
    self->follower.program = owner->program;
    self->follower.collective = random_case(owner, next, shared);
    self->follower.is_blocking = choose_manner(owner, 2) == 0;
    CHECK_EQ(sem_init(&self->follower.has_returned, 0, 0), 0);
    CHECK_OK(weft_work_on_done(self->works[0], follow, &self->follower));
    return WEFT_OK;
}

static void add_op(step *self, weft_p2p_kind kind, int peer, int tag, size_t bytes, uint64_t seed)
{
    uint8_t *data = test_alloc(bytes);

    for (size_t i = 0; kind == WEFT_SEND && i < bytes; i++)
        data[i] = message_byte(seed, i);
    self->seeds[self->op_count] = seed;
    self->ops[self->op_count++] = (weft_p2p_op){kind, {data, bytes, WEFT_BYTES, NULL}, peer, tag};
}

static weft_status start_messages(run *owner, step *self, weft_group *group, uint64_t *shared)
{
    const int rank = weft_group_rank(group), size = weft_group_size(group);
    const uint64_t manner = choose_manner(owner, 3);
    const size_t most_bytes = MOST_MESSAGE_BYTES >> owner->program->halvings;

    self->kind = MESSAGING;
    for (int i = 0; i < MESSAGES; i++) {
        const int from = (int)test_random(shared, (uint64_t)size),
                  to = (int)test_random(shared, (uint64_t)size);
        const int tag = (int)test_random(shared, 2);
        const size_t bytes = test_random(shared, 1 + (most_bytes >> test_random(shared, 16)));
        if (to == rank)
            add_op(self, WEFT_RECV, from, tag, bytes, *shared);
        if (from == rank)
            add_op(self, WEFT_SEND, to, tag, bytes, *shared);
    }
    if (manner < 2)
        return weft_batch_send_recv(group, self->ops, self->op_count,
                                    manner == 1 ? &self->works[0] : NULL);
    for (size_t i = 0; i < self->op_count; i++) {
        const weft_p2p_op *op = &self->ops[i];
        WEFT_TRY((op->kind == WEFT_SEND ? weft_send : weft_recv)(group, op->buffer, op->peer,
                                                                 op->tag, &self->works[i]));
    }
    return WEFT_OK;
}

static weft_status start(run *owner, step *self, weft_group *group, uint64_t shared)
{
    const uint64_t kind = test_random(&shared, 3);

    if (kind == 0)
        return start_messages(owner, self, group, &shared);
    if (kind == 1 && owner->program->style == PROGRAM_CALLBACKS)
        return start_with_callback(owner, self, group, &shared);
    return start_collective(owner, self, group, &shared);
}

/* Waits for `work`, if there is any, and releases it. */
static bool fails(run *owner, weft_work *work)
{
    const bool has_failed = work && note(owner, weft_work_wait(work, 0)) != WEFT_OK;

    weft_work_release(work);
    return has_failed;
}

static void finish_follower(run *owner, struct follower *self)
{
    while (sem_wait(&self->has_returned) != 0)
        continue;
    sem_destroy(&self->has_returned);
    const bool has_failed =
        note(owner, weft_error_raise(&self->failure)) != WEFT_OK || fails(owner, self->work);
    (has_failed || !self->collective.group ? case_free : case_verify)(&self->collective);
}

static void finish(run *owner, step *self)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(self->works); i++)
        self->has_failed |= fails(owner, self->works[i]);
    /* Once a wait has cleared a failure, later functions would run on what never arrived. */
    if (self->stream) {
        weft_work *reached;
        CHECK_OK(weft_stream_record(self->stream, &reached));
        self->has_failed |= fails(owner, reached);
    }
    if (self->kind == COLLECTIVE)
        (self->has_failed ? case_free : case_verify)(&self->collective);
    if (self->follower.program)
        finish_follower(owner, &self->follower);
    for (size_t i = 0; i < self->op_count; i++) {
        uint8_t *data = self->ops[i].buffer.data;
        for (size_t at = 0; !self->has_failed && at < self->ops[i].buffer.count; at++)
            CHECK(data[at] == message_byte(self->seeds[i], at));
        free(data);
    }
    *self = (step){.kind = IDLE};
}

weft_status program_run(const program *self)
{
    run *state = test_alloc(sizeof *state);
    uint64_t order = self->seed;
    int index = 0;

    state->program = self;
    state->own = weft_hash(self->seed, (uint64_t)weft_group_rank(self->groups[0]) + 2);
    for (int i = 0; i < STREAMS; i++)
        CHECK_OK(weft_stream_acquire(WEFT_HOST, i % 2, &state->streams[i]));
    for (; index < self->steps && state->failure.status == WEFT_OK; index++) {
        weft_group *group = self->groups[test_random(&order, PROGRAM_GROUPS)];
        const uint64_t shared = test_random(&order, UINT64_MAX);
        step *next = &state->window[index % MOST_IN_FLIGHT];

        finish(state, next);
        if (self->before_step && state->failure.status == WEFT_OK)
            self->before_step(self->context, index);
        if (group && state->failure.status == WEFT_OK)
            next->has_failed = note(state, start(state, next, group, shared)) != WEFT_OK;
    }
    for (int i = 0; i < MOST_IN_FLIGHT; i++)
        finish(state, &state->window[(index + i) % MOST_IN_FLIGHT]);
    for (int i = 0; i < STREAMS; i++)
        weft_stream_release(state->streams[i]);

    const weft_status status = weft_error_raise(&state->failure);
    free(state);
    return status;
}

void program_shuffle(int *ranks, int size, uint64_t *seed)
{
    for (int rank = 0; rank < size; rank++) {
        const size_t other = test_random(seed, (uint64_t)rank + 1);
        ranks[rank] = other < (size_t)rank ? ranks[other] : rank;
        ranks[other] = rank;
    }
}
