/* What the tests of the mock's rules share. They are linked with the mock, and call it directly. */
#ifndef WEFT_NPU_RULES_RIG_H
#define WEFT_NPU_RULES_RIG_H

#include "gpu/mock/controls.h"
#include "npu/mock/api.h"
#include "support/harness.h"

#include <pthread.h>

#define A2 "Ascend910B1"
#define A3 "Ascend910_9391"
#define A950 "Ascend950PR_9599"
#define A910 "Ascend910B"
#define A310P "Ascend310P3"

#define INT32_TYPE HCCL_DATA_TYPE_INT32
#define SMALL_CONFIG \
    ((HcclCommConfig){sizeof(HcclCommConfig), HCCL_COMM_CONFIG_MAGIC_WORD, 1, 0, 1, 0})

/* A case runs once for each parameter below `cases`, with a process for each rank. */
void run_rule(const char *name, void (*test)(weft_test *), int ranks, size_t cases);
#define RUN_RULE(test, ranks, cases) run_rule(#test, test, ranks, cases)

void run_device_rules(void);
void run_stream_rules(void);
void run_communicator_rules(void);
void run_call_rules(void);

#define CHECK_DONE(call) CHECK_EQ(call, 0)

/* Checks the code, and the message that ACL keeps. */
#define CHECK_REFUSED(call, code, part) (CHECK_EQ(call, code), CHECK_CONTAINS(recent_error(), part))
const char *recent_error(void);

/* BRIEF_MS is many times what a stream needs if nothing holds it. */
enum { BRIEF_MS = 30 };
#define CHECK_HANGS(stream) \
    CHECK_EQ(aclrtSynchronizeStreamWithTimeout(stream, BRIEF_MS), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT)
#define CHECK_ENDS(stream) CHECK_DONE(aclrtSynchronizeStreamWithTimeout(stream, TEST_TIMEOUT_MS))

/* The rest of the case must end the process, with a message that holds `part`. It comes first. */
void expect_misuse(const char *part);

extern mock_controls mock;

enum { RIG_COUNT = 16, RIG_BYTES = RIG_COUNT * sizeof(int32_t) };

typedef struct rig {
    aclrtStream stream;
    int32_t *src, *dst; /* on the device: 100 * device + index, and zeros */
    HcclComm comm;
} rig;

void rig_prepare(void);
void choose_chip(const char *name);

/* Makes the device current. There is no communicator. */
rig rig_open(int device);

/* Rank 0's root info, on every rank. A case has one. */
const HcclRootInfo *shared_root_info(weft_test *t);

/* On the rank's own device, with a communicator of all ranks. */
rig rig_connect(weft_test *t);

/* A communicator of one rank, on the current device. */
HcclComm lone_communicator(void);

HcclResult rig_sum(const rig *self, uint64_t count);

aclrtStream new_stream(void);
aclrtEvent new_event(void);

/* Holds the stream until the flag is nonzero. */
void hold(aclrtStream stream, atomic_int *flag);

/* Reads device memory at once. */
int32_t peek(const int32_t *element);

pthread_t start_thread(void *(*main)(void *), void *context);

#endif
