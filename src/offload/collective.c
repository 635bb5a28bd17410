/* Collectives on a GPU. Each is also a collective on the hosts, where only its header travels. */
#include "base/inlining.h"
#include "base/scratch.h"
#include "group/submit.h"
#include "offload/device_op.h"

static weft_status check_connected(const weft_gpu *gpu, const void *arguments)
{
    (void)arguments;
    if (atomic_load(&gpu->collectives))
        return WEFT_OK;
    return weft_fail(
        WEFT_ERR_INVALID,
        "a group's first collective on %s cannot be captured into a graph: run it once before",
        gpu->ccl->device->a_noun);
}

/* The outputs are the received blocks, except an unreduced block that is also the source. */
static weft_status create_fence(weft_device_op *self, const void *arguments)
{
    const weft_call *call = arguments;
    const weft_call_shape *shape = weft_shape_of(call);
    const int rank = self->base.group->rank, size = self->base.group->size;
    weft_scratch scratch;
    weft_span *sent = weft_scratch_take(&scratch, 2 * (size_t)size * sizeof *sent, "a call");

    if (!sent)
        return WEFT_ERR_RESOURCE;
    weft_span *received = sent + size;
    const weft_status status = weft_fence_create(&self->gpu->fences, &self->call, 0,
                                                 shape->gathers ? (size_t)size : 1, &self->fence);
    weft_call_spans(call, rank, size, sent, received);
    for (int peer = 0;
         status == WEFT_OK && peer < size && (shape->gathers || self->fence->output_count == 0);
         peer++) {
        const uintptr_t block = (uintptr_t)call->dst + received[peer].start;
        if (peer != rank || shape->reduces || block != (uintptr_t)call->src + sent[peer].start)
            weft_fence_add_output(self->fence, (void *)block, received[peer].count, call->dtype);
    }
    return weft_scratch_free(&scratch, status);
}

static weft_status compare(weft_device_op *self, void *arguments)
{
    weft_call *call = arguments;

    WEFT_TRY(weft_group_compare(self->base.group, call, &self->record, &self->comparison));
    self->call.sequence = call->sequence;
    return WEFT_OK;
}

static weft_status launch(weft_gpu *gpu, const void *call, weft_device_stream stream,
                          uint64_t timeout_ms)
{
    return weft_communicator_launch(atomic_load(&gpu->collectives), call, stream, timeout_ms);
}

static const weft_device_op_type type = {WEFT_FOR_COLLECTIVES, check_connected, create_fence,
                                         compare, .launch = launch};

static weft_status check(weft_group *group, const weft_ccl_ops *ccl, const weft_call *call,
                         const weft_stream_deps *deps)
{
    weft_gpu *gpu;

    WEFT_TRY(weft_gpu_bind(group, ccl, deps->streams[0]->native.device, &gpu));
    if (gpu->compare_first && weft_holds_up_comparison(group))
        return weft_fail(WEFT_ERR_INVALID,
                         "a function on the group's stream cannot wait for the comparison that "
                         "WEFT_COMPARE_FIRST asks for");
    if (!weft_shape_of(call)->reduces ||
        ccl->check_op(call->op, call->dtype, group->size) == WEFT_OK)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "op is %s for %s on %s, but %s", weft_op_name(call->op),
                     weft_dtype_name(call->dtype), ccl->device->a_noun, weft_last_error());
}

WEFT_SLOW_PATH weft_status weft_gpu_collective(weft_group *group, const weft_ccl_ops *ccl,
                                               weft_call *call, const weft_stream_deps *deps,
                                               weft_work **work)
{
    weft_device_op *device_op = NULL;

    WEFT_TRY(group->backend->check(group->state));
    weft_status status = check(group, ccl, call, deps);
    if (status == WEFT_OK)
        status = weft_device_op_create(group, ccl, &type, call->kind, call, deps, sizeof *device_op,
                                       &device_op);
    if (status != WEFT_OK)
        return weft_group_refuse(group, weft_shape_of(call)->name, status);
    call->on_gpu = true;
    return weft_device_op_launch(device_op, call, deps, work);
}
