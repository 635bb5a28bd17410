/* Streams, events, words, callbacks and captures. */
#include "npu/rules/rig.h"

#define INVALID ACL_ERROR_RT_PARAM_INVALID

static int stream_status(aclrtStream stream)
{
    aclrtStreamStatus status;

    CHECK_DONE(aclrtStreamQuery(stream, &status));
    return (int)status;
}

static int event_status(aclrtEvent event)
{
    aclrtEventRecordedStatus status;

    CHECK_DONE(aclrtQueryEventStatus(event, &status));
    return (int)status;
}

static void the_two_statuses_are_opposite(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    aclrtEvent event = new_event();

    CHECK(stream_status(npu.stream) == 0 && event_status(event) == 1);
    hold(npu.stream, &t->common->flags[0]);
    CHECK_DONE(aclrtRecordEvent(event, npu.stream));
    CHECK(stream_status(npu.stream) == 1 && event_status(event) == 0);
    t->common->flags[0] = 1;
    CHECK_DONE(aclrtSynchronizeEvent(event));
    CHECK(stream_status(npu.stream) == 0 && event_status(event) == 1);
    mock.events_lag = true;
    CHECK_EQ(event_status(event), 0);
}

static void a_wait_keeps_the_record_that_it_saw(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    aclrtStream waiter = new_stream();
    aclrtEvent event = new_event();

    hold(npu.stream, &t->common->flags[0]);
    CHECK_DONE(aclrtRecordEvent(event, npu.stream));
    CHECK_DONE(aclrtStreamWaitEvent(waiter, event));
    CHECK_DONE(aclrtRecordEvent(event, NULL));
    CHECK_DONE(aclrtDestroyEvent(event));
    CHECK_HANGS(waiter);
    t->common->flags[0] = 1;
    CHECK_ENDS(waiter);
}

static void flags_and_timeouts_are_checked(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    void *handle;

    CHECK_EQ(aclrtCreateStreamWithConfig(&handle, 0, 4), INVALID);
    CHECK_EQ(aclrtCreateEventExWithFlag(&handle, 0), INVALID);
    CHECK_DONE(aclrtCreateEventExWithFlag(&handle, ACL_EVENT_TIME_LINE));
    CHECK_REFUSED(aclrtStreamWaitEvent(npu.stream, handle), INVALID, "lacks ACL_EVENT_SYNC");
    CHECK_EQ(aclrtSynchronizeStreamWithTimeout(npu.stream, 0), INVALID);
    CHECK_EQ(aclrtStreamAbort(NULL), INVALID);
}

static void streams_and_events_run_out(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    void *handle;

    for (int i = 1; i < 1984; i++)
        new_stream();
    CHECK_EQ(aclrtCreateStreamWithConfig(&handle, 0, 0), ACL_ERROR_RT_NO_STREAM_RESOURCE);
    CHECK_DONE(aclrtDestroyStream(npu.stream));
    new_stream();
    for (int i = 0; i < 65536; i++)
        new_event();
    CHECK_EQ(aclrtCreateEventExWithFlag(&handle, ACL_EVENT_SYNC), ACL_ERROR_RT_NO_EVENT_RESOURCE);
}

static const char *const handle_misuses[] = {
    "a stream was used after its destruction",
    "an event is NULL, or was used after its destruction",
    "a stream's handle is not one",
    "failure mode was set twice",
};

static void handles_are_not_misused(weft_test *t)
{
    expect_misuse(handle_misuses[t->parameter]);
    const rig npu = rig_open(t->rank);
    aclrtEvent event = new_event();

    CHECK_DONE(aclrtSetStreamFailureMode(npu.stream, ACL_STOP_ON_FAILURE));
    switch (t->parameter) {
    case 0:
        CHECK_DONE(aclrtDestroyStreamForce(npu.stream));
        aclrtRecordEvent(event, npu.stream);
        break;
    case 1:
        CHECK_DONE(aclrtDestroyEvent(event));
        aclrtRecordEvent(event, npu.stream);
        break;
    case 2:
        aclrtRecordEvent(npu.stream, event);
        break;
    default:
        aclrtSetStreamFailureMode(npu.stream, ACL_STOP_ON_FAILURE);
    }
}

static void a_word_is_on_the_device(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    const uint64_t half_way_round = ((uint64_t)1 << 63) + 7;
    aclrtStream equal = new_stream();
    void *pinned;

    CHECK_DONE(aclrtMallocHost(&pinned, 8));
    CHECK_REFUSED(aclrtValueWait(pinned, 0, ACL_STREAM_WAIT_VALUE_GEQ, npu.stream), INVALID,
                  "on the device");
    CHECK_REFUSED(aclrtValueWrite(npu.dst + 1, 0, 0, npu.stream), INVALID, "aligned");
    CHECK_EQ(aclrtValueWrite(npu.dst, 0, 1, npu.stream), INVALID);

    CHECK_DONE(aclrtMemcpy(npu.dst, 8, &half_way_round, 8, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK_DONE(aclrtValueWait(npu.dst, 5, ACL_STREAM_WAIT_VALUE_GEQ, npu.stream));
    CHECK_DONE(aclrtValueWait(npu.dst, 5, ACL_STREAM_WAIT_VALUE_EQ, equal));
    CHECK_HANGS(npu.stream);
    CHECK_DONE(aclrtValueWrite(npu.dst, 6, 0, NULL));
    CHECK_ENDS(npu.stream);
    CHECK_HANGS(equal);
    CHECK_DONE(aclrtMemcpy(npu.dst, 8, &(uint64_t){5}, 8, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK_ENDS(equal);
}

static void old_chips_lack_aborts_and_words(weft_test *t)
{
    choose_chip(t->parameter ? A910 : A310P);
    const rig npu = rig_open(t->rank);

    CHECK_CONTAINS(aclrtGetSocName(), t->parameter ? A910 : A310P);
    CHECK_EQ(aclrtStreamAbort(npu.stream), ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    CHECK_EQ(aclrtValueWait(npu.dst, 0, ACL_STREAM_WAIT_VALUE_GEQ, npu.stream),
             ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
}

static void a_fill_can_queue_behind_other_streams(weft_test *t)
{
    const rig npu = rig_open(t->rank);

    mock.has_one_queue = true;
    hold(new_stream(), &t->common->flags[0]);
    CHECK_DONE(aclrtMemsetAsync(npu.dst, 4, 0xff, 4, npu.stream));
    CHECK_HANGS(npu.stream);
    t->common->flags[0] = 1;
    CHECK_DONE(aclrtSynchronizeDevice());
    CHECK_EQ(peek(npu.dst), -1);
}

/* ---- Aborts and failures */

static void *synchronize_until_aborted(void *stream)
{
    CHECK_DONE(aclrtSetDevice(0));
    CHECK_REFUSED(aclrtSynchronizeStream(stream), ACL_ERROR_RT_STREAM_ABORT, "aborted");
    return NULL;
}

static void an_abort_drops_queued_records(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    aclrtStream waiter = new_stream();
    aclrtEvent event = new_event();

    CHECK_DONE(aclrtValueWait(npu.dst, 1, ACL_STREAM_WAIT_VALUE_GEQ, npu.stream));
    CHECK_DONE(aclrtMemsetAsync(npu.src, 4, 0xff, 4, npu.stream));
    CHECK_DONE(aclrtRecordEvent(event, npu.stream));
    CHECK_DONE(aclrtStreamWaitEvent(waiter, event));
    const pthread_t thread = start_thread(synchronize_until_aborted, npu.stream);
    test_await(&mock.synchronizations, 1);
    CHECK_DONE(aclrtStreamAbort(npu.stream));
    pthread_join(thread, NULL);

    CHECK_DONE(aclrtMemsetAsync(npu.dst, 4, 0xff, 4, npu.stream));
    CHECK_ENDS(npu.stream);
    CHECK(peek(npu.src) == 0 && peek(npu.dst) == -1);
    CHECK_HANGS(waiter);
    CHECK_EQ(event_status(event), ACL_EVENT_RECORDED_STATUS_NOT_READY);
    CHECK_DONE(aclrtStreamAbort(waiter));
    CHECK_ENDS(waiter);
}

static void *abort_in_thread(void *stream)
{
    CHECK_DONE(aclrtSetDevice(0));
    CHECK_DONE(aclrtStreamAbort(stream));
    return NULL;
}

/* An abort lasts until the running call has noticed it, so a launch may need several tries. */
static void a_stream_takes_no_task_during_its_abort(weft_test *t)
{
    const rig npu = rig_connect(t);
    const double deadline = test_seconds() + TEST_TIMEOUT_MS / 1e3;
    aclError result = ACL_SUCCESS;

    mock.kernels_hang = true;
    while (result == ACL_SUCCESS && test_seconds() < deadline) {
        CHECK_DONE(rig_sum(&npu, 1));
        CHECK_HANGS(npu.stream);
        const pthread_t thread = start_thread(abort_in_thread, npu.stream);
        for (int i = 0; i < 100 && result == ACL_SUCCESS; i++, test_sleep(1e-4))
            result = aclrtMemsetAsync(npu.dst, 1, 0, 1, npu.stream);
        pthread_join(thread, NULL);
    }
    CHECK_REFUSED(result, ACL_ERROR_RT_STREAM_ABORT, "being aborted");
}

/* The parameter says whether it is forced. */
static void only_a_plain_destruction_waits(weft_test *t)
{
    const rig npu = rig_open(t->rank);

    CHECK_DONE(aclrtValueWait(npu.dst, t->parameter, ACL_STREAM_WAIT_VALUE_GEQ, npu.stream));
    CHECK_DONE(aclrtMemsetAsync(npu.src, 4, 0xff, 4, npu.stream));
    CHECK_DONE((t->parameter ? aclrtDestroyStreamForce : aclrtDestroyStream)(npu.stream));
    CHECK_EQ(peek(npu.src), t->parameter ? 0 : -1);
}

/* Queues a call that fails, a fill of `src` and a record. */
static aclrtEvent fail_a_task(weft_test *t, const rig *npu)
{
    aclrtEvent event = new_event();

    mock.failing_kernel = 1;
    hold(npu->stream, &t->common->flags[0]);
    CHECK_DONE(rig_sum(npu, 2));
    CHECK_DONE(aclrtMemsetAsync(npu->src, 4, 0xff, 4, npu->stream));
    CHECK_DONE(aclrtRecordEvent(event, npu->stream));
    t->common->flags[0] = 1;
    CHECK_EQ(aclrtSynchronizeStream(npu->stream), ACL_ERROR_RT_AICPU_EXCEPTION);
    CHECK_EQ(peek(npu->dst + 1), 0);
    return event;
}

static void a_stream_goes_on_after_a_failed_task(weft_test *t)
{
    const rig npu = rig_connect(t);

    CHECK_EQ(event_status(fail_a_task(t, &npu)), ACL_EVENT_RECORDED_STATUS_COMPLETE);
    CHECK_EQ(stream_status(npu.stream), ACL_STREAM_STATUS_COMPLETE);
    CHECK_EQ(peek(npu.src), -1);
}

static void one_stream_makes_its_context_stop_on_failure(weft_test *t)
{
    const aclError failure = ACL_ERROR_RT_AICPU_EXCEPTION;
    const rig npu = rig_connect(t);
    aclrtStream other = new_stream();

    CHECK_DONE(aclrtSetStreamFailureMode(other, ACL_STOP_ON_FAILURE));
    aclrtEvent event = fail_a_task(t, &npu);
    CHECK_EQ(peek(npu.src), 0);
    CHECK_REFUSED(aclrtQueryEventStatus(event, &(aclrtEventRecordedStatus){0}), failure, "stopped");
    CHECK_EQ(aclrtStreamQuery(other, &(aclrtStreamStatus){0}), failure);
    CHECK_EQ(aclrtRecordEvent(event, other), failure);
    CHECK_ENDS(rig_open(1).stream);
}

/* ---- Callbacks */

static uint64_t this_thread(void)
{
    return (uint64_t)pthread_self();
}

static void note_thread(void *thread)
{
    *(uint64_t *)thread = this_thread();
}

/* The parameter says whether it blocks. */
static void a_callback_runs_in_its_subscriber(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    const aclrtCallbackBlockType blocks = t->parameter;
    uint64_t thread = 0;

    CHECK_EQ(aclrtLaunchCallback(note_thread, &thread, blocks, npu.stream),
             ACL_ERROR_RT_STREAM_NO_CB_REG);
    CHECK_EQ(aclrtProcessReport(1), ACL_ERROR_RT_THREAD_SUBSCRIBE);
    CHECK_DONE(aclrtSubscribeReport(this_thread(), npu.stream));
    CHECK_EQ(aclrtProcessReport(0), INVALID);
    CHECK_EQ(aclrtProcessReport(1), ACL_ERROR_RT_REPORT_TIMEOUT);
    CHECK_EQ(aclrtLaunchCallback(NULL, NULL, blocks, npu.stream), INVALID);

    CHECK_DONE(aclrtLaunchCallback(note_thread, &thread, blocks, npu.stream));
    if (blocks)
        CHECK_HANGS(npu.stream);
    else
        CHECK_ENDS(npu.stream);
    CHECK_EQ(thread, 0);
    CHECK_DONE(aclrtProcessReport(-1));
    CHECK_EQ(thread, this_thread());
    CHECK_ENDS(npu.stream);
}

static void a_stream_has_one_subscriber_and_a_subscriber_one_device(weft_test *t)
{
    const rig npu = rig_open(t->rank);

    CHECK_DONE(aclrtSubscribeReport(1, npu.stream));
    CHECK_DONE(aclrtSubscribeReport(1, new_stream()));
    CHECK_EQ(aclrtSubscribeReport(2, npu.stream), ACL_ERROR_RT_STREAM_SUBSCRIBE);
    CHECK_EQ(aclrtUnSubscribeReport(2, npu.stream), ACL_ERROR_RT_STREAM_SUBSCRIBE);
    CHECK_DONE(aclrtUnSubscribeReport(1, npu.stream));
    CHECK_DONE(aclrtSubscribeReport(2, npu.stream));
    CHECK_EQ(aclrtSubscribeReport(1, rig_open(1).stream), ACL_ERROR_RT_THREAD_SUBSCRIBE);
}

static void allocate(void *unused)
{
    aclrtMallocHost(&unused, 1);
}

static void launch(void *stream)
{
    aclrtLaunchHostFunc(stream, allocate, NULL);
}

static void synchronize(void *stream)
{
    aclrtSynchronizeStream(stream);
}

static void abort_stream(void *stream)
{
    aclrtStreamAbort(stream);
}

static const aclrtCallback forbidden[] = {allocate, launch, synchronize, abort_stream};

static void a_callback_may_do_little(weft_test *t)
{
    expect_misuse("a callback allocated, freed, launched or synchronized");
    const rig npu = rig_open(t->rank);

    CHECK_DONE(aclrtSubscribeReport(this_thread(), npu.stream));
    CHECK_DONE(
        aclrtLaunchCallback(forbidden[t->parameter], new_stream(), ACL_CALLBACK_BLOCK, npu.stream));
    aclrtProcessReport(-1);
}

static void a_stream_has_one_kind_of_callback(weft_test *t)
{
    expect_misuse("both a subscription and host functions");
    const rig npu = rig_open(t->rank);
    uint64_t thread = 0;

    CHECK_DONE(aclrtLaunchHostFunc(npu.stream, note_thread, &thread));
    CHECK_ENDS(npu.stream);
    CHECK(thread != 0 && thread != this_thread());
    aclrtSubscribeReport(this_thread(), npu.stream);
}

/* ---- Captures */

static aclmdlRICaptureStatus capture_status(aclrtStream stream)
{
    aclmdlRICaptureStatus status;

    CHECK_DONE(aclmdlRICaptureGetInfo(stream, &status, &(aclmdlRI){NULL}));
    return status;
}

static void a_capture_runs_nothing_and_spreads_by_events(weft_test *t)
{
    const rig npu = rig_open(t->rank);
    aclrtStream other = new_stream();
    aclrtEvent event = new_event();
    aclmdlRI model;

    CHECK_EQ(aclmdlRICaptureBegin(NULL, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL),
             ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
    CHECK_DONE(aclmdlRICaptureBegin(npu.stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    CHECK_DONE(aclrtMemsetAsync(npu.dst, 4, 0xff, 4, npu.stream));
    CHECK_EQ(aclrtStreamWaitEvent(npu.stream, event), ACL_ERROR_RT_CAPTURE_DEPENDENCY);
    CHECK_DONE(aclrtRecordEvent(event, npu.stream));
    CHECK_EQ(aclrtQueryEventStatus(event, &(aclrtEventRecordedStatus){0}),
             ACL_ERROR_RT_EVENT_CAPTURED);
    CHECK_EQ(capture_status(other), ACL_MODEL_RI_CAPTURE_STATUS_NONE);
    CHECK_DONE(aclrtStreamWaitEvent(other, event));
    CHECK_EQ(capture_status(other), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
    CHECK_EQ(aclrtSynchronizeStream(other), ACL_ERROR_RT_STREAM_CAPTURED);
    CHECK_EQ(aclmdlRICaptureEnd(other, &model), ACL_ERROR_RT_STREAM_NOT_CAPTURED);
    CHECK_DONE(aclmdlRICaptureEnd(npu.stream, &model));
    CHECK_DONE(aclrtSynchronizeDevice());
    CHECK_EQ(peek(npu.dst), 0);
}

static void *copy_relaxed_and_then_not(void *element)
{
    aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;

    CHECK_DONE(aclrtSetDevice(0));
    CHECK_DONE(aclmdlRICaptureThreadExchangeMode(&mode));
    peek(element);
    CHECK_DONE(aclmdlRICaptureThreadExchangeMode(&mode));
    CHECK_EQ(aclrtMemcpy(element, 4, &mode, 4, ACL_MEMCPY_HOST_TO_DEVICE),
             ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT);
    return NULL;
}

static void a_copy_in_any_thread_spoils_a_capture(weft_test *t)
{
    const rig npu = rig_open(t->rank);

    CHECK_DONE(aclmdlRICaptureBegin(npu.stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    pthread_join(start_thread(copy_relaxed_and_then_not, npu.dst), NULL);
    CHECK_EQ(capture_status(npu.stream), ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED);
    CHECK_REFUSED(aclmdlRICaptureEnd(npu.stream, &(aclmdlRI){NULL}),
                  ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "spoilt");
}

void run_stream_rules(void)
{
    RUN_RULE(the_two_statuses_are_opposite, 1, 1);
    RUN_RULE(a_wait_keeps_the_record_that_it_saw, 1, 1);
    RUN_RULE(flags_and_timeouts_are_checked, 1, 1);
    RUN_RULE(streams_and_events_run_out, 1, 1);
    RUN_RULE(handles_are_not_misused, 1, WEFT_COUNT_OF(handle_misuses));
    RUN_RULE(a_word_is_on_the_device, 1, 1);
    RUN_RULE(old_chips_lack_aborts_and_words, 1, 2);
    RUN_RULE(a_fill_can_queue_behind_other_streams, 1, 1);

    RUN_RULE(an_abort_drops_queued_records, 1, 1);
    RUN_RULE(a_stream_takes_no_task_during_its_abort, 1, 1);
    RUN_RULE(only_a_plain_destruction_waits, 1, 2);
    RUN_RULE(a_stream_goes_on_after_a_failed_task, 1, 1);
    RUN_RULE(one_stream_makes_its_context_stop_on_failure, 1, 1);

    RUN_RULE(a_callback_runs_in_its_subscriber, 1, 2);
    RUN_RULE(a_stream_has_one_subscriber_and_a_subscriber_one_device, 1, 1);
    RUN_RULE(a_callback_may_do_little, 1, WEFT_COUNT_OF(forbidden));
    RUN_RULE(a_stream_has_one_kind_of_callback, 1, 1);

    RUN_RULE(a_capture_runs_nothing_and_spreads_by_events, 1, 1);
    RUN_RULE(a_copy_in_any_thread_spoils_a_capture, 1, 1);
}
