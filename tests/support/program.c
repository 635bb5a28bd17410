#include "support/program.h"

#include "base/error.h"
#include "support/cases.h"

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
} step;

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

static weft_status start_collective(step *self, weft_group *group, uint64_t *shared, uint64_t *own,
                                    weft_stream **streams)
{
    const uint64_t manner = test_random(own, 4);

    self->kind = COLLECTIVE;
    self->collective = case_random(group, shared, MOST_COUNT);
    self->collective.in_place = test_random(own, 2) == 1;
    self->collective.stream = self->stream =
        manner >= 2 ? streams[test_random(own, STREAMS)] : NULL;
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

static void add_op(step *self, weft_p2p_kind kind, int peer, int tag, size_t bytes, uint64_t seed)
{
    uint8_t *data = test_alloc(bytes);

    for (size_t i = 0; kind == WEFT_SEND && i < bytes; i++)
        data[i] = message_byte(seed, i);
    self->seeds[self->op_count] = seed;
    self->ops[self->op_count++] = (weft_p2p_op){kind, {data, bytes, WEFT_BYTES, NULL}, peer, tag};
}

static weft_status start_messages(step *self, weft_group *group, uint64_t *shared, uint64_t *own)
{
    const int rank = weft_group_rank(group), size = weft_group_size(group);
    const uint64_t manner = test_random(own, 3);

    self->kind = MESSAGING;
    for (int i = 0; i < MESSAGES; i++) {
        const int from = (int)test_random(shared, (uint64_t)size),
                  to = (int)test_random(shared, (uint64_t)size);
        const int tag = (int)test_random(shared, 2);
        const size_t bytes = test_random(shared, MOST_MESSAGE_BYTES >> test_random(shared, 16));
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

static void keep_first(weft_error *first, weft_status status)
{
    if (first->status == WEFT_OK)
        weft_error_keep(first, status);
}

static void finish(step *self, weft_error *failure)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(self->works); i++) {
        if (self->works[i])
            keep_first(failure, weft_work_wait(self->works[i], 0));
        weft_work_release(self->works[i]);
    }
    /* Once a wait has cleared a failure, later functions would run on what never arrived. */
    if (self->stream) {
        weft_work *reached;
        CHECK_OK(weft_stream_record(self->stream, &reached));
        keep_first(failure, weft_work_wait(reached, 0));
        weft_work_release(reached);
    }
    if (self->kind == COLLECTIVE)
        (failure->status == WEFT_OK ? case_verify : case_free)(&self->collective);
    for (size_t i = 0; i < self->op_count; i++) {
        uint8_t *data = self->ops[i].buffer.data;
        for (size_t at = 0; failure->status == WEFT_OK && at < self->ops[i].buffer.count; at++)
            CHECK(data[at] == message_byte(self->seeds[i], at));
        free(data);
    }
    *self = (step){.kind = IDLE};
}

weft_status program_run(const program *self)
{
    step *window = test_alloc(MOST_IN_FLIGHT * sizeof *window);
    uint64_t order = self->seed,
             own = weft_hash(self->seed, (uint64_t)weft_group_rank(self->groups[0]) + 2);
    weft_error failure = {WEFT_OK, ""};
    weft_stream *streams[STREAMS];

    for (int i = 0; i < STREAMS; i++)
        CHECK_OK(weft_stream_acquire(WEFT_HOST, i % 2, &streams[i]));
    for (int i = 0; i < self->steps && failure.status == WEFT_OK; i++) {
        weft_group *group = self->groups[test_random(&order, 2)];
        uint64_t shared = test_random(&order, UINT64_MAX);
        step *next = &window[i % MOST_IN_FLIGHT];

        finish(next, &failure);
        if (group && failure.status == WEFT_OK)
            keep_first(&failure, test_random(&shared, 3) == 0
                                     ? start_messages(next, group, &shared, &own)
                                     : start_collective(next, group, &shared, &own, streams));
    }
    for (int i = 0; i < MOST_IN_FLIGHT; i++)
        finish(&window[i], &failure);
    for (int i = 0; i < STREAMS; i++)
        weft_stream_release(streams[i]);
    free(window);
    return weft_error_raise(&failure);
}
