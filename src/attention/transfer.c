/* The sends and receives of a pass. */
#include "attention/pass.h"

weft_status weft_pass_post(const weft_pass *pass, weft_message_tag message, weft_p2p_op *ops,
                           size_t count, weft_work **work)
{
    /* Another thread's pass may be under way in the same group. */
    const int tag = (int)((WEFT_PASS_TAGS * pass->sequence + message) & INT32_MAX);
    size_t kept = 0;

    for (size_t i = 0; i < count; i++) {
        ops[i].tag = tag;
        if (ops[i].buffer.count > 0)
            ops[kept++] = ops[i];
    }
    *work = NULL;
    return kept > 0 ? weft_group_post(pass->plan->group, pass->kind, ops, kept, work) : WEFT_OK;
}

weft_status weft_pass_wait(const weft_pass *pass, weft_work *work, weft_status status)
{
    const char *name = weft_call_shapes[pass->kind].name;

    if (!work)
        return status;
    const weft_error first = weft_error_capture(status);
    status = weft_group_await(pass->plan->group, name, work);
    /* The peers are in the middle of the pass, so only breaking the group can tell them. */
    if (status == WEFT_ERR_RESOURCE)
        status = weft_group_break(pass->plan->group, name, status);
    return first.status != WEFT_OK ? weft_error_raise(&first) : status;
}
