/* The stream API on an accelerator's streams. */
#include "gpu/fixture.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void a_pool_has_real_priorities(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_stream *normal, *high, *found, *again;

    CHECK_OK(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &normal));
    CHECK_OK(weft_stream_acquire(0, WEFT_PRIORITY_HIGH, &high));
    CHECK(!vendor_is_urgent(vendor.handle_of(normal)));
    CHECK_EQ(vendor_is_urgent(vendor.handle_of(high)), !ON_NPU);
    CHECK(weft_stream_device(high) == 0 && weft_stream_device(NULL) == WEFT_HOST);
    CHECK_EQ(weft_stream_id(high), (uintptr_t)vendor.handle_of(high));
    CHECK(weft_stream_from_id(weft_stream_id(high), &found) == WEFT_OK && found == high);

    CHECK_OK(vendor.wrap(0, vendor.handle_of(high), &found));
    CHECK_EQ(weft_stream_priority(found), BY_VENDOR(WEFT_PRIORITY_HIGH, WEFT_PRIORITY_NORMAL));
    CHECK(weft_stream_id(found) != weft_stream_id(high));
    weft_stream_release(found);

    /* A stream is not reused while its last user's work is running, but afterwards it is. */
    void *const handle = vendor.handle_of(normal);
    CHECK_OK(weft_stream_run(normal, test_hold, &t->common->flags[0], NULL));
    weft_stream_release(normal);
    CHECK_OK(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &again));
    CHECK(vendor.handle_of(again) != handle);
    t->common->flags[0] = 1;
    test_await_no_threads();
    CHECK_OK(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &normal));
    CHECK(vendor.handle_of(normal) == handle);
    CHECK_OK(weft_stream_run(normal, test_hold, &t->common->flags[0], NULL));
    fixture_synchronize(normal);
    weft_stream_release(normal);
    weft_stream_release(again);
    weft_stream_release(high);
    fixture_close(&gpu);
}

static void a_groups_stream_is_made_once(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_stream *before, *after, *p2p;
    weft_group *group;
    weft_work *work;

    t->options.high_priority = true;
    CHECK_OK(weft_group_create(&t->options, &group));
    CHECK_OK(weft_group_collective_stream(group, gpu.device, &before));
    CHECK_EQ(vendor_is_urgent(vendor.handle_of(before)), !ON_NPU);
    fixture_group_works(&gpu, group);
    CHECK(weft_group_collective_stream(group, gpu.device, &after) == WEFT_OK && after == before);
    CHECK(weft_group_p2p_stream(group, gpu.device, &p2p) == WEFT_OK && p2p != before);

    /* The call runs on that stream, so work that a framework queues there by id comes later. */
    weft_buffer sum = fixture_filled(&gpu, 1, 1);
    CHECK_OK(weft_all_reduce(group, sum, sum, WEFT_SUM, &work));
    CHECK_OK(vendor.wrap(gpu.device, (void *)(uintptr_t)weft_stream_id(before), &sum.stream));
    CHECK_EQ(fixture_read(&gpu, sum), t->size);
    weft_stream_release(sum.stream);
    test_complete(work);

    weft_group_destroy(group);
    fixture_close(&gpu);
}

static void a_group_takes_the_callers_streams(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_stream *own[2], *host, *found;
    weft_work *work;

    for (int i = 0; i < 2; i++)
        CHECK_OK(vendor.wrap(gpu.device, vendor_create_stream(), &own[i]));
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &host));
    CHECK_FAILS(weft_group_set_streams(t->group, own[0], NULL), WEFT_ERR_INVALID, "is NULL");
    CHECK_FAILS(weft_group_set_streams(t->group, host, host), WEFT_ERR_INVALID, "one accelerator");
    CHECK_FAILS(weft_group_set_streams(t->group, own[0], own[0]), WEFT_ERR_INVALID, "must differ");
    for (int repeat = 0; repeat < 2; repeat++)
        CHECK_OK(weft_group_set_streams(t->group, own[0], own[1]));
    CHECK_FAILS(weft_group_set_streams(t->group, own[0], gpu.stream), WEFT_ERR_INVALID,
                "already has another stream");
    CHECK_OK(weft_group_p2p_stream(t->group, gpu.device, &found));
    CHECK(vendor.handle_of(found) == vendor.handle_of(own[1]));
    weft_stream_release(own[1]);

    /* Only the order of the caller's stream makes this read wait. */
    weft_buffer sum = fixture_filled(&gpu, 1, 1);
    fixture_delay(gpu.stream, 0.02);
    CHECK_OK(weft_all_reduce(t->group, sum, sum, WEFT_SUM, &work));
    sum.stream = own[0];
    CHECK_EQ(fixture_read(&gpu, sum), t->size);
    test_complete(work);
    weft_stream_release(own[0]);
    weft_stream_release(host);
    fixture_finish(t, &gpu);
}

static weft_status double_slowly(void *value)
{
    test_sleep(0.01);
    *(int32_t *)value *= 2;
    return WEFT_OK;
}

static void functions_and_events_keep_the_order(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_buffer value = fixture_filled(&gpu, 1, 3);
    int32_t *on_host = fixture_on_host(&gpu, value);
    weft_stream *host, *legacy;
    weft_work *work;

    /* A function between two of the GPU's steps. */
    fixture_synchronize(gpu.stream);
    *on_host = 0;
    fixture_delay(gpu.stream, 0.01);
    fixture_download(&gpu, value);
    CHECK_OK(weft_stream_run(gpu.stream, double_slowly, on_host, NULL));
    fixture_upload(&gpu, value);

    /* From the GPU to a stream on the host, and back to the default stream. */
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &host));
    CHECK_OK(vendor.wrap(gpu.device, NULL, &legacy));
    CHECK_OK(weft_stream_record(gpu.stream, &work));
    CHECK_OK(weft_stream_wait_for(host, work));
    weft_work_release(work);
    CHECK_OK(weft_stream_run(host, double_slowly, on_host, &work));
    CHECK_OK(weft_stream_wait_for(legacy, work));
    weft_work_release(work);
    value.stream = legacy;
    fixture_delay(legacy, 0.01);
    fixture_upload(&gpu, value);

    /* From one native stream to another. */
    CHECK_OK(weft_stream_record(legacy, &work));
    CHECK_OK(weft_stream_wait_for(gpu.stream, work));
    weft_work_release(work);
    value.stream = gpu.stream;
    fixture_download(&gpu, value);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    CHECK_EQ(*on_host, 12);
    weft_stream_release(legacy);
    weft_stream_release(host);
    fixture_close(&gpu);
}

static weft_status fail(void *context)
{
    (void)context;
    return weft_set_error(WEFT_ERR_FUNCTION, "no data");
}

static void an_error_is_sticky_and_the_gpu_goes_on(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    int32_t value = 1;

    CHECK_OK(weft_stream_run(gpu.stream, test_hold, &t->common->flags[0], NULL));
    CHECK_FAILS(weft_stream_wait(gpu.stream, 10), WEFT_ERR_TIMEOUT, "the stream goes on");
    t->common->flags[0] = 1;
    CHECK_OK(weft_stream_run(gpu.stream, fail, NULL, NULL));
    CHECK_OK(weft_stream_run(gpu.stream, double_slowly, &value, NULL));
    const weft_buffer data = fixture_filled(&gpu, 1, 5);
    CHECK_EQ(fixture_read(&gpu, data), 5);
    CHECK_FAILS(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL), WEFT_ERR_FUNCTION,
                "all_reduce: earlier work on its stream failed: no data");
    CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_FUNCTION, "no data");
    CHECK_EQ(value, 1);
    fixture_group_works(&gpu, t->group);
    fixture_close(&gpu);
}

static void bad_devices_and_addresses_are_refused(weft_test *t)
{
    fixture other = fixture_open(1), gpu = fixture_open(0);
    weft_buffer data = fixture_filled(&gpu, 1, 0),
                elsewhere = fixture_buffer(&other, 1, WEFT_INT32);
    weft_stream *stream;
    int32_t on_host = 0;
    int status;

    CHECK_FAILS(weft_stream_acquire(99, WEFT_PRIORITY_NORMAL, &stream), WEFT_ERR_INVALID,
                "device is 99, but this process sees");
    CHECK_FAILS(BY_VENDOR(weft_stream_wrap_acl, weft_stream_wrap_cuda)(0, NULL, &stream),
                WEFT_ERR_INVALID, "this process uses " GPU "s, and a process has one kind");
    CHECK(!BY_VENDOR(weft_stream_acl, weft_stream_cuda)(gpu.stream));
    CHECK_FAILS(vendor.wrap(WEFT_HOST, NULL, &stream), WEFT_ERR_INVALID, "device is -1");
    CHECK_FAILS(vendor.wrap(0, vendor.handle_of(other.stream), &stream), WEFT_ERR_INVALID,
                BY_VENDOR("not in its primary context", "not in its default context"));
    CHECK_FAILS(weft_all_reduce(t->group, data, elsewhere, WEFT_SUM, NULL), WEFT_ERR_INVALID,
                "streams are on devices 0 and 1");
    CHECK_FAILS(weft_all_reduce(t->group, data, INT32(on_host), WEFT_SUM, NULL), WEFT_ERR_INVALID,
                "one buffer is on " GPU " 0 and another has no stream");
    elsewhere.stream = gpu.stream;
    CHECK_FAILS(weft_broadcast(t->group, elsewhere, 0, NULL), WEFT_ERR_INVALID,
                "a buffer is on " GPU " 1, but its stream on " GPU " 0");
    data.data = &on_host;
    CHECK_FAILS(weft_broadcast(t->group, data, 0, NULL), WEFT_ERR_INVALID,
                RUNTIME " knows no memory");
    fixture_group_works(&gpu, t->group);
    CHECK_FAILS(weft_group_p2p_stream(t->group, 1, &stream), WEFT_ERR_INVALID,
                "device is 1, but this rank already uses " GPU " 0");

    if (!TEST_SANITIZED) { /* a thread inside their allocator would leave the child's locked */
        const pid_t child = fork();
        if (child == 0)
            _exit(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &stream) != WEFT_ERR_FORKED);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    fixture_close(&gpu);
    fixture_close(&other);
}

int main(void)
{
    RUN_ON_GPUS(a_pool_has_real_priorities, 1, .no_group = true);
    RUN_ON_GPUS(a_groups_stream_is_made_once, 2, .no_group = true);
    RUN_ON_GPUS(a_group_takes_the_callers_streams, 2);
    RUN_ON_GPUS(functions_and_events_keep_the_order, 1);
    RUN_ON_GPUS(an_error_is_sticky_and_the_gpu_goes_on, 1);
    if (!fixture_is_real())
        unsetenv(vendor.visible_devices); /* it needs two */
    RUN_ON_MOCK(bad_devices_and_addresses_are_refused, 1);
    return test_finish();
}
