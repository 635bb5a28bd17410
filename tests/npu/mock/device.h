/* A mock of ACL and HCCL, as strict as their manuals and as late as they allow.
 *
 * A stream is a thread that runs each task some time after it was queued. One lock guards all
 * state: every entry point takes it, and every other function expects it. */
#ifndef WEFT_NPU_MOCK_DEVICE_H
#define WEFT_NPU_MOCK_DEVICE_H

#include "gpu/mock/common/base.h"

#pragma GCC visibility push(default)
#include "api.h"
#pragma GCC visibility pop

/* Whether this build poses as CANN 8.1. */
#ifndef MOCK_IS_OLD
#define MOCK_IS_OLD 0
#endif

enum { LATE_US = 50, FOREVER = -1 };

/* ---- The lock */

void take_lock(void);
void release_lock(void);

/* Begins an entry point, and holds the lock until the end of the block. */
#define ENTER() __attribute__((cleanup(leave), unused)) const int entered = enter()
int enter(void);
void leave(const int *unused);

/* These two release the lock meanwhile. The first returns false once the deadline has passed. */
bool await_change(int64_t deadline);
void pause_for(unsigned microseconds);

void announce_change(void);
int64_t deadline_in(int32_t milliseconds);
bool has_passed(int64_t deadline);

/* ---- Errors */

/* Keeps the reason for aclGetRecentErrMsg, and returns ACL's or HCCL's `code`. */
void remember(const char *reason);
#define fail(code, reason) (remember(reason), (code))

#define TRY(call)                             \
    do {                                      \
        const __typeof__(call) code = (call); \
        if (code != 0)                        \
            return code;                      \
    } while (0)

/* ---- Devices */

/* WEFT_TEST_CHIP holds the name. */
typedef enum chip_family { CHIP_310P, CHIP_910, CHIP_A2, CHIP_A3, CHIP_950 } chip_family;
chip_family chip(void);

/* A device, which is also its default context. */
typedef struct npu {
    int id, physical_id;
    int references; /* by aclrtSetDevice */
    int streams, events;
    size_t used_bytes;
    bool stops_on_failure;
    aclError failure; /* that has stopped its streams */
    bool has_thread_in_hccl;
} npu;

/* NULL if this thread has no context. */
npu *current_device(void);
aclError check_context(void);
aclError check_not_stopped(const npu *device);

/* For calls that allocate, free, launch or synchronize, which a callback must not make. */
aclError check_caller(void);
void set_in_callback(bool is_inside);

npu *device_at(int32_t id);

#endif
