#include "capture.h"

#include "stream.h"

#include <pthread.h>

typedef struct capture {
    task_queue *origin;
    pthread_t thread;
    aclmdlRICaptureMode mode;
    bool is_spoilt;
} capture;

static capture captures[DEVICES];
static _Thread_local aclmdlRICaptureMode thread_mode;

bool is_capturing(const npu *device)
{
    return captures[device->id].origin != NULL;
}

aclError check_capture_mode(void)
{
    capture *self = &captures[current_device()->id];

    if (!self->origin || self->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED ||
        thread_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED)
        return ACL_SUCCESS;
    if (!pthread_equal(self->thread, pthread_self()) &&
        (self->mode != ACL_MODEL_RI_CAPTURE_MODE_GLOBAL || thread_mode != self->mode))
        return ACL_SUCCESS;
    self->is_spoilt = true;
    return fail(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "a capture forbids synchronous copies");
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode)
{
    const aclmdlRICaptureMode previous = thread_mode;

    thread_mode = *mode;
    *mode = previous;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    if (queue->is_default || is_capturing(queue->device))
        return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the default stream, or a second capture");
    captures[queue->device->id] = (capture){queue, pthread_self(), mode};
    queue->is_captured = true;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus *status, aclmdlRI *model)
{
    task_queue *queue;

    ENTER();
    TRY(find_on_any_device(stream, &queue));
    capture *self = &captures[queue->device->id];
    if (status)
        *status = !queue->is_captured ? ACL_MODEL_RI_CAPTURE_STATUS_NONE
                  : self->is_spoilt   ? ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED
                                      : ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE;
    if (model)
        *model = queue->is_captured ? self : NULL;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *model)
{
    task_queue *queue;

    ENTER();
    TRY(find_queue(stream, &queue));
    capture *self = &captures[queue->device->id];
    if (self->origin != queue)
        return fail(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "no capture began on this stream");
    for (task_queue *each = all_queues(); each; each = each->next)
        each->is_captured &= each->device != queue->device;
    self->origin = NULL;
    *model = self->is_spoilt ? NULL : self;
    return self->is_spoilt ? fail(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "the capture was spoilt")
                           : ACL_SUCCESS;
}
