/* In step i a rank holds the keys and values of the rank i places before it. */
#include "attention/local.h"

typedef enum cargo_kind { BLOCK, GRADS } cargo_kind;

static int owner_in(const weft_pass *pass, int step)
{
    const weft_group *group = pass->plan->group;
    return (group->rank - step + group->size) % group->size;
}

static size_t floats_in(const weft_pass *pass, int step, cargo_kind cargo)
{
    const size_t tokens = pass->plan->shards[owner_in(pass, step)].tokens;
    return cargo == BLOCK ? weft_block_floats(pass, tokens) : weft_grad_floats(pass, tokens);
}

/* Starts passing what this rank holds in `step` to the next rank, and getting the next step's. */
static weft_status shift(const weft_pass *pass, int step, cargo_kind cargo, float *held,
                         float *next, weft_work **work)
{
    weft_group *group = pass->plan->group;
    /* Another thread's pass may be under way in the same group. */
    const int tag = (int)((2 * pass->sequence + cargo) & INT32_MAX);
    const weft_p2p_op ops[] = {
        {WEFT_RECV,
         {next, floats_in(pass, step + 1, cargo), WEFT_FLOAT32, NULL},
         owner_in(pass, 1),
         tag},
        {WEFT_SEND,
         {held, floats_in(pass, step, cargo), WEFT_FLOAT32, NULL},
         (group->rank + 1) % group->size,
         tag},
    };
    return weft_group_post(group, pass->kind, ops, WEFT_COUNT_OF(ops), work);
}

/* Waits for a shift, if there is one, even after a failure: it uses the workspace. */
static weft_status land(const weft_pass *pass, weft_work *work, weft_status status)
{
    weft_error first;

    if (!work)
        return status;
    weft_error_keep(&first, status);
    status = weft_group_await(pass->plan->group, weft_call_shapes[pass->kind].name, work);
    /* The others are in the middle of the ring, and cannot be told in any other way. */
    if (status == WEFT_ERR_RESOURCE)
        status = weft_group_break(pass->plan->group, weft_call_shapes[pass->kind].name, status);
    return first.status != WEFT_OK ? weft_error_raise(&first) : status;
}

weft_status weft_attention_forward(weft_attention_plan *plan, const weft_attention_args *args)
{
    weft_pass pass;

    WEFT_TRY(weft_pass_open(&pass, plan, WEFT_CALL_ATTENTION_FORWARD, args));
    weft_local_pack(&pass, pass.blocks[0]);
    weft_local_begin(&pass);
    for (int step = 0; step < plan->group->size; step++) {
        float *held = pass.blocks[step % 2], *next = pass.blocks[1 - step % 2];
        weft_work *block_shift = NULL;

        if (step + 1 < plan->group->size)
            WEFT_TRY(shift(&pass, step, BLOCK, held, next, &block_shift));
        weft_local_forward(&pass, owner_in(&pass, step), held);
        WEFT_TRY(land(&pass, block_shift, WEFT_OK));
    }
    return WEFT_OK;
}

/* A block's gradients follow it one step behind: while a rank computes its own part, the sum of the
 * earlier ranks' parts arrives. After a hop from every rank they are home. */
weft_status weft_attention_backward(weft_attention_plan *plan, const weft_attention_args *args)
{
    weft_pass pass;

    WEFT_TRY(weft_pass_open(&pass, plan, WEFT_CALL_ATTENTION_BACKWARD, args));
    weft_local_pack(&pass, pass.blocks[0]);
    weft_local_begin(&pass);

    const int ranks = plan->group->size;
    float *const arriving = pass.grads[2];
    weft_work *grads_shift = NULL;
    for (int step = 0; step < ranks; step++) {
        float *held = pass.blocks[step % 2], *next = pass.blocks[1 - step % 2],
              *grads = pass.grads[step % 2];
        weft_work *block_shift = NULL;
        weft_status status =
            step + 1 < ranks ? shift(&pass, step, BLOCK, held, next, &block_shift) : WEFT_OK;

        if (status == WEFT_OK)
            weft_local_backward(&pass, owner_in(&pass, step), held, grads);
        WEFT_TRY(land(&pass, block_shift, land(&pass, grads_shift, status)));
        if (step > 0)
            weft_local_add(&pass, grads, arriving, floats_in(&pass, step, GRADS));
        if (ranks > 1)
            WEFT_TRY(shift(&pass, step, GRADS, grads, arriving, &grads_shift));
    }
    WEFT_TRY(land(&pass, grads_shift, WEFT_OK));
    weft_local_unpack(&pass, ranks > 1 ? arriving : pass.grads[0]);
    return WEFT_OK;
}
