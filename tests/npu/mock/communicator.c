#include "communicator.h"

#include "memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POLL_US = 500, CONNECT_TIMEOUT_MS = 140000, PATH_BYTES = 64 };

static communicator *communicators;

const char *HcclGetErrorString(HcclResult result)
{
    return result == HCCL_E_REMOTE    ? "remote error"
           : result == HCCL_E_TIMEOUT ? "timeout"
                                      : "an error of the mock's";
}

uint32_t HcclGetCommConfigCapability(void)
{
    return MOCK_IS_OLD ? 5 : 12;
}

static void enter_hccl(npu *device)
{
    if (device->has_thread_in_hccl)
        misuse("two threads are in HCCL on one device");
    device->has_thread_in_hccl = true;
}

static int64_t connect_deadline(void)
{
    return deadline_in(mock.connect_timeout_ms ? mock.connect_timeout_ms : CONNECT_TIMEOUT_MS);
}

static HcclResult pause_until(int64_t deadline)
{
    pause_for(POLL_US);
    return has_passed(deadline) ? fail(HCCL_E_TIMEOUT, "connecting to the peers timed out")
                                : HCCL_SUCCESS;
}

/* ---- Initialization */

static fabric *map_fabric(int fd)
{
    void *shared = mmap(NULL, sizeof(fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return shared == MAP_FAILED ? NULL : shared;
}

/* The root info starts with the /proc path of an open memfd, so no file needs a name. */
HcclResult HcclGetRootInfo(HcclRootInfo *info)
{
    ENTER();
    if (check_caller() != ACL_SUCCESS)
        return HCCL_E_RUNTIME;
    for (size_t i = 0; i < sizeof info->internal; i++)
        info->internal[i] = (char)(1 + i % 127);
    const int fd = memfd_create("mock", MFD_CLOEXEC);
    snprintf(info->internal, PATH_BYTES, "/proc/%d/fd/%d", getpid(), fd);
    if (fd < 0 || ftruncate(fd, sizeof(fabric)) != 0 || write(fd, info, sizeof *info) < 0)
        misuse("cannot make shared memory");
    return HCCL_SUCCESS;
}

/* A root that has died leaves the others trying to reach it. */
static HcclResult reach_root(communicator *self, const HcclRootInfo *info, int64_t deadline)
{
    if (strncmp(info->internal, "/proc/", strlen("/proc/")) != 0)
        return fail(HCCL_E_PARA, "the root info is damaged");
    const int fd = open(info->internal, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        for (;;)
            TRY(pause_until(deadline));
    self->fabric = map_fabric(fd);
    close(fd);
    if (!self->fabric || memcmp(&self->fabric->root_info, info, sizeof *info) != 0)
        return fail(HCCL_E_PARA, "the root info is damaged");
    return HCCL_SUCCESS;
}

static HcclResult meet_members(communicator *self, const HcclRootInfo *info)
{
    const int64_t deadline = connect_deadline();

    TRY(reach_root(self, info, deadline));
    struct member *members = self->fabric->members, *own = &members[self->rank];
    if (atomic_exchange(&own->is_taken, true))
        misuse("a root info was used for a second communicator, or two ranks have one number");
    own->size = self->size;
    own->host = mock.host;
    own->device = self->device->physical_id;
    own->has_arrived = true;
    for (const struct member *each = members; each < members + self->size; each++) {
        while (!each->has_arrived)
            TRY(pause_until(deadline));
        if (each->size != self->size)
            return fail(HCCL_E_PARA, "the ranks differ in their number");
        for (const struct member *other = members; other < each; other++)
            if (other->host == each->host && other->device == each->device)
                return fail(HCCL_E_PARA, "two ranks have the same device");
    }
    return HCCL_SUCCESS;
}

static HcclResult read_config(const HcclCommConfig *config, int64_t *buffer_bytes)
{
    const char *setting = getenv("HCCL_BUFFSIZE");

    if (config->magic != HCCL_COMM_CONFIG_MAGIC_WORD)
        return fail(HCCL_E_PARA, "the configuration lacks its magic word");
    if (config->version != 1 || config->size != sizeof *config)
        return fail(HCCL_E_PARA, "the configuration's size does not fit its version");
    if (config->hcclBufferSize == 0 ||
        (config->hcclDeterministic > 2 &&
         config->hcclDeterministic != HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET))
        return fail(HCCL_E_PARA, "the configuration has a bad value");
    const int64_t megabytes = config->hcclBufferSize != HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET
                                  ? config->hcclBufferSize
                              : setting ? strtol(setting, NULL, 10)
                                        : HCCL_COMM_DEFAULT_BUFFSIZE;
    *buffer_bytes = 2 * megabytes << 20;
    return HCCL_SUCCESS;
}

HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo *info, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm)
{
    int64_t buffer_bytes;

    ENTER();
    if (!info || !config || !comm)
        return fail(HCCL_E_PTR, "an argument is NULL");
    if (size > DEVICES || rank >= size)
        return fail(HCCL_E_PARA, "a bad rank or size");
    TRY(read_config(config, &buffer_bytes));
    if (check_caller() != ACL_SUCCESS)
        return HCCL_E_RUNTIME;

    communicator *self = zeroed(sizeof *self);
    *self =
        (communicator){(int)rank, (int)size, current_device(), buffer_bytes, .next = communicators};
    communicators = self;
    enter_hccl(self->device);
    const HcclResult result = meet_members(self, info);
    self->device->has_thread_in_hccl = false;
    TRY(result);
    if (!reserve_memory(self->device, buffer_bytes))
        return fail(HCCL_E_OOM, "the device has no room for the communicator's buffers");
    mock.communicators++;
    *comm = self;
    return HCCL_SUCCESS;
}

/* ---- Its life */

static HcclResult check_alive(const communicator *self)
{
    if (!self)
        return fail(HCCL_E_PTR, "the communicator is NULL");
    if (self->state == DESTROYED)
        misuse("a communicator was used after its destruction");
    return HCCL_SUCCESS;
}

static HcclResult check_usable(const communicator *self)
{
    TRY(check_alive(self));
    if (check_caller() != ACL_SUCCESS)
        return HCCL_E_RUNTIME;
    if (current_device() != self->device)
        misuse("a communicator was used under another device's context");
    return HCCL_SUCCESS;
}

HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *error)
{
    ENTER();
    TRY(check_alive(comm));
    if (chip() != CHIP_950)
        *error = mock.network_is_down ? fail(HCCL_E_REMOTE, "the network is down") : HCCL_SUCCESS;
    return HCCL_SUCCESS;
}

HcclResult HcclCommDestroy(HcclComm comm)
{
    communicator *self = comm;

    ENTER();
    TRY(check_usable(self));
    if (self->state == IN_A_CALL)
        return fail(HCCL_E_AGAIN, "the communicator is in use");
    self->state = DESTROYED;
    self->is_stalled = true;
    reserve_memory(self->device, -self->buffer_bytes);
    mock.communicators--;
    return HCCL_SUCCESS;
}

/* ---- Calls */

HcclResult begin_call(HcclComm comm)
{
    communicator *self = comm;

    TRY(check_usable(self));
    enter_hccl(self->device);
    self->state = IN_A_CALL;
    pause_for(LATE_US);
    while (mock.calls_stall) {
        mock.stuck_calls++;
        pause_for(POLL_US);
        mock.stuck_calls--;
    }
    return HCCL_SUCCESS;
}

void end_call(communicator *self)
{
    self->device->has_thread_in_hccl = false;
    if (self->state != DESTROYED)
        self->state = IDLE;
}

static HcclResult keep_connecting(communicator *self, int64_t deadline)
{
    self->state = CONNECTING;
    const HcclResult result = pause_until(deadline);
    if (self->state == DESTROYED)
        return fail(HCCL_E_INTERNAL, "the communicator was destroyed while a call connected");
    self->state = IN_A_CALL;
    return result;
}

HcclResult connect_call(communicator *self, call_kind kind, unsigned peers, signature mine)
{
    const call_kind counterpart = kind == SEND ? RECEIVE : kind == RECEIVE ? SEND : kind;
    const int64_t deadline = connect_deadline();
    struct greeting *own = self->fabric->greetings[kind][self->rank];
    unsigned strangers = 0;

    while (mock.launches_block) {
        mock.stuck_calls++;
        const HcclResult result = keep_connecting(self, deadline);
        mock.stuck_calls--;
        TRY(result);
    }
    for (int peer = 0; peer < self->size; peer++)
        if (peers >> peer & 1 && !own[peer].is_made) {
            own[peer].signature = mine;
            own[peer].is_made = true;
            strangers |= 1U << peer;
        }
    for (int peer = 0; peer < self->size; peer++) {
        const struct greeting *theirs = &self->fabric->greetings[counterpart][peer][self->rank];
        while (peers >> peer & 1 && !theirs->is_made)
            TRY(keep_connecting(self, deadline));
        if (strangers >> peer & 1 && memcmp(&theirs->signature, &mine, sizeof mine) != 0)
            return fail(HCCL_E_PARA, "the ranks' arguments differ");
    }
    return HCCL_SUCCESS;
}
