#include "npu/rules/rig.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static HcclRootInfo *root_info;

void rig_prepare(void)
{
    root_info =
        mmap(NULL, sizeof *root_info, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(root_info != MAP_FAILED);
    unsetenv("ASCEND_RT_VISIBLE_DEVICES");
    unsetenv("HCCL_BUFFSIZE");
    unsetenv("WEFT_TEST_CHIP");
}

void run_rule(const char *name, void (*test)(weft_test *), int ranks, size_t cases)
{
    for (size_t i = 0; i < cases; i++)
        test_run(name, test, (test_setup){ranks, i, .processes = true, .no_group = true});
}

const char *recent_error(void)
{
    const char *message = aclGetRecentErrMsg();
    return message ? message : "";
}

void expect_misuse(const char *part)
{
    char output[4096] = "";
    int ends[2], status;

    CHECK_DONE(pipe(ends));
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDERR_FILENO);
        return;
    }
    close(ends[1]);
    CHECK(read(ends[0], output, sizeof output - 1) >= 0);
    CHECK_CONTAINS(output, "mock: ");
    CHECK_CONTAINS(output, part);
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE);
    _exit(EXIT_SUCCESS);
}

void choose_chip(const char *name)
{
    setenv("WEFT_TEST_CHIP", name, true);
}

static int32_t *on_device(const int32_t *values)
{
    void *memory;

    CHECK_DONE(aclrtMalloc(&memory, RIG_BYTES, ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK_DONE(aclrtMemcpy(memory, RIG_BYTES, values, RIG_BYTES, ACL_MEMCPY_HOST_TO_DEVICE));
    return memory;
}

rig rig_open(int device)
{
    const aclError initialized = aclInit(NULL);
    int32_t values[RIG_COUNT], zeros[RIG_COUNT] = {0};

    CHECK(initialized == ACL_SUCCESS || initialized == ACL_ERROR_REPEAT_INITIALIZE);
    CHECK_DONE(aclrtSetDevice(device));
    for (int i = 0; i < RIG_COUNT; i++)
        values[i] = 100 * device + i;
    return (rig){new_stream(), on_device(values), on_device(zeros)};
}

const HcclRootInfo *shared_root_info(weft_test *t)
{
    if (t->rank == 0)
        CHECK_DONE(HcclGetRootInfo(root_info));
    test_barrier(t, t->size);
    return root_info;
}

rig rig_connect(weft_test *t)
{
    rig self = rig_open(t->rank);

    CHECK_DONE(HcclCommInitRootInfoConfig(t->size, shared_root_info(t), t->rank, &SMALL_CONFIG,
                                          &self.comm));
    return self;
}

HcclComm lone_communicator(void)
{
    HcclRootInfo info;
    HcclComm comm;

    CHECK_DONE(HcclGetRootInfo(&info));
    CHECK_DONE(HcclCommInitRootInfoConfig(1, &info, 0, &SMALL_CONFIG, &comm));
    return comm;
}

HcclResult rig_sum(const rig *self, uint64_t count)
{
    return HcclAllReduce(self->src, self->dst, count, INT32_TYPE, HCCL_REDUCE_SUM, self->comm,
                         self->stream);
}

aclrtStream new_stream(void)
{
    aclrtStream stream;

    CHECK_DONE(aclrtCreateStreamWithConfig(&stream, 0, ACL_STREAM_FAST_LAUNCH));
    return stream;
}

aclrtEvent new_event(void)
{
    aclrtEvent event;

    CHECK_DONE(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    return event;
}

static void await_flag(void *flag)
{
    test_await(flag, 1);
}

void hold(aclrtStream stream, atomic_int *flag)
{
    CHECK_DONE(mock_launch_kernel(stream, await_flag, flag));
}

int32_t peek(const int32_t *element)
{
    int32_t value;

    CHECK_DONE(aclrtMemcpy(&value, sizeof value, element, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST));
    return value;
}

pthread_t start_thread(void *(*main)(void *), void *context)
{
    pthread_t thread;

    CHECK_DONE(pthread_create(&thread, NULL, main, context));
    return thread;
}
