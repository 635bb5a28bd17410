/* The lock, errors, chips and contexts. */
#include "device.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MILLION = 1000000, BILLION = 1000000000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static npu devices[DEVICES];
static int device_count;
static bool is_initialized, is_finalized;
static char soc_name[32];

static _Thread_local npu *current;
static _Thread_local const char *recent_error;
static _Thread_local bool is_in_callback;

void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

int enter(void)
{
    take_lock();
    if (is_finalized)
        misuse("ACL or HCCL was used after aclFinalize");
    return 0;
}

void leave(const int *unused)
{
    (void)unused;
    release_lock();
}

static int64_t nanoseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * BILLION + now.tv_nsec;
}

int64_t deadline_in(int32_t milliseconds)
{
    return milliseconds == FOREVER ? FOREVER : nanoseconds() + (int64_t)milliseconds * MILLION;
}

bool has_passed(int64_t deadline)
{
    return deadline != FOREVER && nanoseconds() >= deadline;
}

bool await_change(int64_t deadline)
{
    if (has_passed(deadline))
        return false;
    if (deadline == FOREVER)
        pthread_cond_wait(&changed, &lock);
    else
        pthread_cond_timedwait(&changed, &lock,
                               &(struct timespec){deadline / BILLION, deadline % BILLION});
    return true;
}

void announce_change(void)
{
    pthread_cond_broadcast(&changed);
}

void pause_for(unsigned microseconds)
{
    release_lock();
    usleep(microseconds);
    take_lock();
}

void remember(const char *reason)
{
    recent_error = reason;
}

const char *aclGetRecentErrMsg(void)
{
    const char *reason = recent_error;

    recent_error = NULL;
    return reason;
}

static void read_environment(void)
{
    const char *name = getenv("WEFT_TEST_CHIP");
    char *list = getenv("ASCEND_RT_VISIBLE_DEVICES");

    if (*soc_name)
        return;
    snprintf(soc_name, sizeof soc_name, "%s", name && *name ? name : "Ascend910B1");
    device_count = count_visible("ASCEND_RT_VISIBLE_DEVICES");
    for (int id = 0; id < device_count; id++)
        devices[id] = (npu){id, list ? (int)strtol(list + (id > 0), &list, 10) : id};
}

static bool name_starts_with(const char *prefix)
{
    return strncmp(soc_name, prefix, strlen(prefix)) == 0;
}

chip_family chip(void)
{
    read_environment();
    if (name_starts_with("Ascend950"))
        return CHIP_950;
    if (name_starts_with("Ascend910_93"))
        return CHIP_A3;
    if (name_starts_with("Ascend910B") && strcmp(soc_name, "Ascend910B") != 0)
        return CHIP_A2;
    return name_starts_with("Ascend910") ? CHIP_910 : CHIP_310P;
}

const char *aclrtGetSocName(void)
{
    ENTER();
    read_environment();
    return soc_name;
}

aclError aclInit(const char *config)
{
    ENTER();
    (void)config;
    if (is_initialized)
        return fail(ACL_ERROR_REPEAT_INITIALIZE, "ACL is initialized already");
    is_initialized = true;
    return ACL_SUCCESS;
}

aclError aclFinalize(void)
{
    ENTER();
    if (mock.communicators > 0)
        misuse("a communicator has outlived ACL");
    is_finalized = true;
    return ACL_SUCCESS;
}

aclError aclrtGetVersion(int32_t *major, int32_t *minor, int32_t *patch)
{
    *major = 1;
    *minor = MOCK_IS_OLD ? 12 : 17;
    *patch = 0;
    return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t *count)
{
    ENTER();
    read_environment();
    if (device_count == 0)
        return fail(ACL_ERROR_RT_NO_DEVICE, "no device is visible");
    *count = (uint32_t)device_count;
    return ACL_SUCCESS;
}

npu *device_at(int32_t id)
{
    read_environment();
    return id >= 0 && id < device_count ? &devices[id] : NULL;
}

npu *current_device(void)
{
    return current && current->references > 0 ? current : NULL;
}

aclError check_context(void)
{
    return current_device() ? ACL_SUCCESS
                            : fail(ACL_ERROR_RT_CONTEXT_NULL, "the thread has no context");
}

aclError check_not_stopped(const npu *device)
{
    return device->failure ? fail(device->failure, "a failed task has stopped the context")
                           : ACL_SUCCESS;
}

aclError check_caller(void)
{
    if (is_in_callback)
        misuse("a callback allocated, freed, launched or synchronized");
    return check_context();
}

void set_in_callback(bool is_inside)
{
    is_in_callback = is_inside;
}

aclError aclrtSetDevice(int32_t device)
{
    ENTER();
    if (!is_initialized)
        return fail(ACL_ERROR_UNINITIALIZE, "ACL is not initialized");
    if (!device_at(device))
        return fail(ACL_ERROR_RT_INVALID_DEVICEID, "there is no such device");
    current = device_at(device);
    current->references++;
    return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t *device)
{
    ENTER();
    TRY(check_context());
    *device = current->id;
    return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext *context)
{
    ENTER();
    TRY(check_context());
    *context = current;
    return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context)
{
    ENTER();
    if (!context)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "the context is NULL");
    if (((npu *)context)->references == 0)
        misuse("a context was used after its device's reset");
    current = context;
    return ACL_SUCCESS;
}
