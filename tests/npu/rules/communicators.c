/* Making, connecting, losing and destroying communicators. */
#include "npu/rules/rig.h"

#include <stdlib.h>
#include <unistd.h>

enum { MEGABYTE = 1 << 20 };

static HcclResult init_alone(const HcclRootInfo *info, HcclCommConfig config)
{
    return HcclCommInitRootInfoConfig(1, info, 0, &config, &(HcclComm){NULL});
}

static void every_byte_of_the_root_info_matters(weft_test *t)
{
    rig_open(t->rank);
    HcclRootInfo info = *shared_root_info(t);

    info.internal[t->parameter ? HCCL_ROOT_INFO_BYTES - 1 : 0] = 0;
    CHECK_REFUSED(init_alone(&info, SMALL_CONFIG), HCCL_E_PARA, "damaged");
}

static void a_root_info_serves_one_communicator(weft_test *t)
{
    expect_misuse("used for a second communicator");
    rig_open(t->rank);
    const HcclRootInfo *info = shared_root_info(t);

    CHECK_DONE(init_alone(info, SMALL_CONFIG));
    init_alone(info, SMALL_CONFIG);
}

static void the_configuration_is_checked(weft_test *t)
{
    rig_open(t->rank);
    const HcclRootInfo *info = shared_root_info(t);
    HcclCommConfig configs[] = {SMALL_CONFIG, SMALL_CONFIG, SMALL_CONFIG,
                                SMALL_CONFIG, SMALL_CONFIG, SMALL_CONFIG};

    configs[0].magic = 0;
    configs[1].size = 24;
    configs[2].version = 0;
    configs[3].version = 10;
    configs[4].hcclBufferSize = 0;
    configs[5].hcclDeterministic = 3;
    for (size_t i = 0; i < WEFT_COUNT_OF(configs); i++)
        CHECK_REFUSED(init_alone(info, configs[i]), HCCL_E_PARA, "configuration");
    CHECK_EQ(init_alone(NULL, SMALL_CONFIG), HCCL_E_PTR);
    CHECK_EQ(HcclCommInitRootInfoConfig(1, info, 1, &SMALL_CONFIG, &(HcclComm){NULL}), HCCL_E_PARA);
}

static void a_communicator_costs_twice_its_buffer(weft_test *t)
{
    static const int64_t megabytes[] = {20, 200, 64};
    HcclCommConfig config = SMALL_CONFIG;
    HcclComm comm;

    rig_open(t->rank);
    const int64_t before = mock.device_bytes;
    config.hcclBufferSize = t->parameter == 0 ? 20 : HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;
    if (t->parameter != 1)
        setenv("HCCL_BUFFSIZE", "64", true);
    CHECK_DONE(HcclCommInitRootInfoConfig(1, shared_root_info(t), 0, &config, &comm));
    CHECK_EQ(mock.device_bytes - before, 2 * megabytes[t->parameter] * MEGABYTE);
    CHECK_EQ(mock.communicators, 1);
    CHECK_DONE(HcclCommDestroy(comm));
    CHECK(mock.device_bytes == before && mock.communicators == 0);

    config.hcclBufferSize = MEGABYTE;
    CHECK_EQ(init_alone(shared_root_info(t), config), HCCL_E_OOM);
}

/* The parameter says whether the ranks are on different hosts. Each calls its device 0. */
static void two_ranks_cannot_share_a_device(weft_test *t)
{
    setenv("ASCEND_RT_VISIBLE_DEVICES", t->rank ? "3" : "3,4", true);
    mock.host = t->parameter && t->rank;
    rig npu = rig_open(0);

    CHECK_EQ(HcclCommInitRootInfoConfig(2, shared_root_info(t), t->rank, &SMALL_CONFIG, &npu.comm),
             t->parameter ? HCCL_SUCCESS : HCCL_E_PARA);
}

static void ranks_agree_on_their_number(weft_test *t)
{
    rig npu = rig_open(t->rank);

    CHECK_REFUSED(HcclCommInitRootInfoConfig(2 + t->rank, shared_root_info(t), t->rank,
                                             &SMALL_CONFIG, &npu.comm),
                  HCCL_E_PARA, "differ in their number");
    test_barrier(t, t->size);
}

/* The parameter says whether the root has died. */
static void initialization_waits_for_the_peers(weft_test *t)
{
    rig npu = rig_open(t->rank);
    const HcclRootInfo *info = shared_root_info(t);

    mock.connect_timeout_ms = BRIEF_MS;
    if (t->rank == 0 && t->parameter)
        test_die(t);
    while (t->parameter && access(info->internal, F_OK) == 0)
        test_sleep(0.001);
    if (t->rank == 1) {
        CHECK_REFUSED(HcclCommInitRootInfoConfig(2, info, 1, &SMALL_CONFIG, &npu.comm),
                      HCCL_E_TIMEOUT, "timed out");
        t->common->flags[0] = 1;
    }
    test_await(&t->common->flags[0], 1);
}

/* ---- Connecting */

static void the_first_call_of_each_kind_waits_for_the_peers(weft_test *t)
{
    const rig npu = rig_connect(t);
    HcclSendRecvItem item = {HCCL_SEND, npu.src, 1, INT32_TYPE, 1};

    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_ENDS(npu.stream);
    if (t->rank == 1)
        return;
    mock.connect_timeout_ms = BRIEF_MS;
    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_EQ(HcclBroadcast(npu.src, 1, INT32_TYPE, 0, npu.comm, npu.stream), HCCL_E_TIMEOUT);
    CHECK_EQ(HcclSend(npu.src, 1, INT32_TYPE, 1, npu.comm, npu.stream), HCCL_E_TIMEOUT);
    CHECK_EQ(HcclBatchSendRecv(&item, 1, npu.comm, npu.stream), HCCL_E_TIMEOUT);
    CHECK_EQ(mock.launches, 2);
}

/* The parameter says whether the calls that differ come second. */
static void only_the_first_call_is_compared(weft_test *t)
{
    const rig npu = rig_connect(t);

    if (!t->parameter) {
        CHECK_REFUSED(rig_sum(&npu, 1 + t->rank), HCCL_E_PARA, "arguments differ");
        return;
    }
    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_DONE(rig_sum(&npu, 1 + t->rank));
    if (t->rank == 0)
        CHECK_ENDS(npu.stream);
    else
        CHECK_HANGS(npu.stream);
    test_barrier(t, t->size);
}

/* ---- Lost peers */

static void a_dead_peer_hangs_the_stream_in_silence(weft_test *t)
{
    const rig npu = rig_connect(t);
    HcclResult error = HCCL_E_AGAIN;

    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_ENDS(npu.stream);
    if (t->rank == 1)
        test_die(t);
    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_HANGS(npu.stream);
    CHECK_DONE(HcclGetCommAsyncError(npu.comm, &error));
    CHECK_EQ(error, HCCL_SUCCESS);

    CHECK_DONE(HcclCommDestroy(npu.comm));
    CHECK_HANGS(npu.stream);
    CHECK_DONE(aclrtStreamAbort(npu.stream));
    CHECK_ENDS(npu.stream);
}

static void a_950_reports_no_asynchronous_error(weft_test *t)
{
    choose_chip(t->parameter ? A950 : A2);
    const rig npu = rig_connect(t);
    HcclResult error = HCCL_E_AGAIN;

    mock.network_is_down = true;
    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_HANGS(npu.stream);
    CHECK_DONE(HcclGetCommAsyncError(npu.comm, &error));
    CHECK_EQ(error, t->parameter ? HCCL_E_AGAIN : HCCL_E_REMOTE);
}

/* The parameter says whether an earlier call is dropped, or else the communicator destroyed. */
static void queued_calls_need_a_sound_communicator(weft_test *t)
{
    const rig npu = rig_connect(t);

    hold(npu.stream, &t->common->flags[0]);
    CHECK_DONE(rig_sum(&npu, 1));
    if (t->parameter) {
        CHECK_DONE(aclrtStreamAbort(npu.stream));
        CHECK_DONE(rig_sum(&npu, 1));
    } else {
        CHECK_DONE(HcclCommDestroy(npu.comm));
    }
    t->common->flags[0] = 1;
    CHECK_HANGS(npu.stream);
}

/* ---- Threads */

static void *sum_in_thread(void *npu)
{
    CHECK_DONE(aclrtSetDevice(0));
    return (void *)(uintptr_t)rig_sum(npu, 1);
}

/* Returns once the thread's call is stuck. */
static pthread_t start_stuck_sum(rig *npu, atomic_int *control)
{
    *control = true;
    const pthread_t thread = start_thread(sum_in_thread, npu);
    test_await(&mock.stuck_calls, 1);
    return thread;
}

static HcclResult result_of(pthread_t thread)
{
    void *result;

    pthread_join(thread, &result);
    return (HcclResult)(uintptr_t)result;
}

static void destroying_gives_20_during_a_call(weft_test *t)
{
    rig npu = rig_connect(t);
    const pthread_t thread = start_stuck_sum(&npu, &mock.calls_stall);

    CHECK_REFUSED(HcclCommDestroy(npu.comm), 20, "in use");
    mock.calls_stall = false;
    CHECK_DONE(result_of(thread));
    CHECK_DONE(HcclCommDestroy(npu.comm));
}

static void destroying_frees_a_call_that_connects(weft_test *t)
{
    rig npu = rig_connect(t);
    const pthread_t thread = start_stuck_sum(&npu, &mock.launches_block);

    CHECK_DONE(HcclCommDestroy(npu.comm));
    CHECK_EQ(result_of(thread), HCCL_E_INTERNAL);
    CHECK_EQ(mock.launches, 0);
}

/* The parameter says whether the second thread initializes, or else calls. */
static void a_device_has_one_thread_in_hccl(weft_test *t)
{
    expect_misuse("two threads are in HCCL on one device");
    rig first = rig_connect(t), second = first;

    second.comm = lone_communicator();
    start_stuck_sum(&first, &mock.launches_block);
    if (t->parameter)
        lone_communicator();
    else
        rig_sum(&second, 1);
}

static const char *const communicator_misuses[] = {
    "used after its destruction",
    "under another device's context",
    "runs two calls at once",
    "both captured and eager calls",
};

static void a_communicator_is_not_misused(weft_test *t)
{
    expect_misuse(communicator_misuses[t->parameter]);
    rig npu = rig_connect(t);

    mock.kernels_hang = true;
    CHECK_DONE(rig_sum(&npu, 1));
    npu.stream = new_stream();
    switch (t->parameter) {
    case 0:
        CHECK_DONE(HcclCommDestroy(npu.comm));
        HcclGetCommAsyncError(npu.comm, &(HcclResult){0});
        break;
    case 1:
        rig_open(1);
        HcclCommDestroy(npu.comm);
        break;
    case 2:
        CHECK_DONE(rig_sum(&npu, 1));
        CHECK_ENDS(npu.stream);
        break;
    default:
        CHECK_DONE(aclmdlRICaptureBegin(npu.stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
        rig_sum(&npu, 1);
    }
}

void run_communicator_rules(void)
{
    RUN_RULE(every_byte_of_the_root_info_matters, 1, 2);
    RUN_RULE(a_root_info_serves_one_communicator, 1, 1);
    RUN_RULE(the_configuration_is_checked, 1, 1);
    RUN_RULE(a_communicator_costs_twice_its_buffer, 1, 3);
    RUN_RULE(two_ranks_cannot_share_a_device, 2, 2);
    RUN_RULE(ranks_agree_on_their_number, 2, 1);
    RUN_RULE(initialization_waits_for_the_peers, 2, 2);

    RUN_RULE(the_first_call_of_each_kind_waits_for_the_peers, 2, 1);
    RUN_RULE(only_the_first_call_is_compared, 2, 2);

    RUN_RULE(a_dead_peer_hangs_the_stream_in_silence, 2, 1);
    RUN_RULE(a_950_reports_no_asynchronous_error, 1, 2);
    RUN_RULE(queued_calls_need_a_sound_communicator, 1, 2);

    RUN_RULE(destroying_gives_20_during_a_call, 1, 1);
    RUN_RULE(destroying_frees_a_call_that_connects, 1, 1);
    RUN_RULE(a_device_has_one_thread_in_hccl, 1, 2);
    RUN_RULE(a_communicator_is_not_misused, 1, WEFT_COUNT_OF(communicator_misuses));
}
