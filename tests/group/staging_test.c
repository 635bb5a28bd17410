/* The copies around a staged call keep their place in the group's order. */
#include "support/harness.h"

typedef struct strided {
    int32_t *values; /* two, with one between them */
    int32_t packed[2];
} strided;

static weft_status pack(void *context)
{
    strided *self = context;

    for (int i = 0; i < 2; i++)
        self->packed[i] = self->values[2 * (size_t)i];
    return WEFT_OK;
}

static weft_status unpack(void *context)
{
    strided *self = context;

    for (int i = 0; i < 2; i++)
        self->values[2 * (size_t)i] = self->packed[i];
    return WEFT_OK;
}

static weft_status fail(void *context)
{
    (void)context;
    return weft_set_error(WEFT_ERR_INVALID, "no room");
}

static weft_status sum(weft_test *t, strided *data, weft_work **work)
{
    const weft_buffer buffer = BUFFER(data->packed, WEFT_INT32);
    return weft_all_reduce(t->group, buffer, buffer, WEFT_SUM, work);
}

/* Rank 0 has queued all but the last before rank 1 makes the first. */
static void each_call_sees_the_last_ones_result(weft_test *t)
{
    int32_t values[] = {t->rank + 1, 5, 10 * (t->rank + 1)};
    strided data[] = {{values}, {values}, {values}};
    const weft_buffer whole = BUFFER(values, WEFT_INT32);
    weft_work *works[3];

    test_await(&t->common->flags[0], t->rank);
    weft_stage_next_call(pack, unpack, &data[0]);
    CHECK_OK(sum(t, &data[0], &works[0]));
    CHECK_OK(weft_all_reduce(t->group, whole, whole, WEFT_SUM, &works[1]));
    weft_stage_next_call(pack, unpack, &data[1]);
    CHECK_OK(sum(t, &data[1], &works[2]));
    t->common->flags[0] = 1;
    weft_stage_next_call(pack, unpack, &data[2]);
    CHECK_OK(sum(t, &data[2], NULL));
    CHECK(values[0] == 24 && values[1] == 10 && values[2] == 240);
    for (size_t i = 0; i < WEFT_COUNT_OF(works); i++)
        test_complete(works[i]);

    weft_stage_next_call(pack, unpack, &data[0]); /* with nothing queued */
    CHECK_OK(sum(t, &data[0], NULL));
    CHECK(values[0] == 48 && values[2] == 480);
}

static weft_status fill(void *context)
{
    int32_t *values = context;

    values[0] = values[2] = 9;
    return WEFT_OK;
}

static void a_send_copies_after_the_functions_on_its_stream(weft_test *t)
{
    int32_t values[3] = {0};
    strided data = {values};
    weft_stream *stream;
    weft_work *work;

    if (t->rank == 1) {
        CHECK_OK(weft_recv(t->group, BUFFER(data.packed, WEFT_INT32), 0, 0, NULL));
        CHECK(data.packed[0] == 9 && data.packed[1] == 9);
        return;
    }
    CHECK_OK(weft_group_p2p_stream(t->group, WEFT_HOST, &stream));
    CHECK_OK(weft_stream_run(stream, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_stream_run(stream, fill, values, NULL));
    weft_stage_next_call(pack, unpack, &data);
    CHECK_FAILS(weft_send(t->group, BUFFER(data.packed, WEFT_INT32), 1, 0, &work), WEFT_ERR_INVALID,
                "only collectives");
    weft_stage_next_call(pack, NULL, &data);
    CHECK_OK(weft_send(t->group, BUFFER(data.packed, WEFT_INT32), 1, 0, &work));
    t->common->flags[0] = 1;
    test_complete(work);
}

/* With the parameter, a barrier is queued before. */
static void a_failed_copy_is_an_error_on_every_rank(weft_test *t)
{
    int32_t values[3] = {1, 1, 1};
    strided data = {values};
    weft_work *before = NULL;

    test_await(&t->common->flags[0], t->rank);
    if (t->parameter)
        CHECK_OK(weft_barrier(t->group, &before));
    t->common->flags[0] = 1;
    weft_stage_next_call(t->rank == 0 ? fail : pack, unpack, &data);
    CHECK_FAILS(sum(t, &data, NULL), t->rank == 0 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED,
                "all_reduce: copying in: no room");
    CHECK(values[0] == 1 && values[2] == 1);
    weft_work_release(before);
    test_group_works(t->group);

    weft_stage_next_call(pack, t->rank == 0 ? fail : unpack, &data);
    sum(t, &data, NULL);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_ABORTED, "copying out: no room");
}

int main(void)
{
    RUN(each_call_sees_the_last_ones_result, 2);
    RUN(a_send_copies_after_the_functions_on_its_stream, 2);
    for (uint64_t is_queued = 0; is_queued < 2; is_queued++)
        RUN(a_failed_copy_is_an_error_on_every_rank, 2, .parameter = is_queued);
    return test_finish();
}
