/* The ring method. In step i a rank computes on the keys of the rank i teams back, while the next
 * step's keys arrive. Keys come straight from their owner, so only the needed ones travel. */
#include "attention/pass.h"

static size_t steps_of(const weft_pass *pass)
{
    return (size_t)pass->plan->group->size / pass->choice.team_size;
}

void weft_ring_lay_out(weft_pass *pass, weft_arena *arena)
{
    const weft_schedule *schedule = pass->schedule;
    const weft_local *team = &pass->team;
    const size_t key_bytes = weft_block_elements(team, 1) * weft_dtype_size(team->shape.dtype);
    const size_t grad_bytes = team->backward ? weft_grad_floats(team, 1) * sizeof(float) : 0;
    size_t received[2] = {0, 0}, sent = 0; /* the most in even steps, in odd ones, and in any */

    for (size_t step = 0; step < steps_of(pass); step++) {
        received[step % 2] = weft_max(received[step % 2], schedule->recv_keys[step].tokens);
        sent = weft_max(sent, step > 0 ? schedule->send_keys[step].tokens : 0);
    }
    pass->blocks[0] = weft_arena_take(arena, received[0] * key_bytes);
    pass->blocks[1] = weft_arena_take(arena, received[1] * key_bytes);
    pass->outgoing = weft_arena_take(arena, sent * key_bytes);
    pass->grads[0] = weft_arena_take(arena, received[0] * grad_bytes);
    pass->grads[1] = weft_arena_take(arena, received[1] * grad_bytes);
    pass->arriving = weft_arena_take(arena, sent * grad_bytes);
}

static int rank_ahead(const weft_pass *pass, size_t teams)
{
    const weft_group *group = pass->plan->group;
    return (group->rank + (int)(teams * pass->choice.team_size)) % group->size;
}

static int rank_behind(const weft_pass *pass, size_t teams)
{
    return rank_ahead(pass, steps_of(pass) - teams);
}

/* Starts the exchange that brings the keys of `step`, if there is such a step. */
static weft_status post_keys(const weft_pass *pass, size_t step, void *block, weft_work **work)
{
    const weft_local *team = &pass->team;

    *work = NULL;
    if (step == steps_of(pass))
        return WEFT_OK;

    const weft_selection *recv_keys = &pass->schedule->recv_keys[step];
    const weft_selection *send_keys = &pass->schedule->send_keys[step];
    weft_p2p_op ops[] = {
        {WEFT_RECV,
         {block, weft_block_elements(team, recv_keys->tokens), team->shape.dtype},
         rank_behind(pass, step)},
        {WEFT_SEND,
         {pass->outgoing, weft_block_elements(team, send_keys->tokens), team->shape.dtype},
         rank_ahead(pass, step)},
    };
    weft_local_pack(team, send_keys, pass->outgoing);
    return weft_pass_post(pass, WEFT_KEYS_TAG, ops, WEFT_COUNT_OF(ops), work);
}

/* Starts returning the gradients of `step` to their keys' owner. */
static weft_status post_grads(const weft_pass *pass, size_t step, weft_work **work)
{
    const size_t theirs = weft_grad_floats(&pass->team, pass->schedule->recv_keys[step].tokens);
    const size_t mine = weft_grad_floats(&pass->team, pass->schedule->send_keys[step].tokens);
    weft_p2p_op ops[] = {
        {WEFT_RECV, {pass->arriving, mine, WEFT_FLOAT32}, rank_ahead(pass, step)},
        {WEFT_SEND, {pass->grads[step % 2], theirs, WEFT_FLOAT32}, rank_behind(pass, step)},
    };
    return weft_pass_post(pass, WEFT_GRADS_TAG, ops, WEFT_COUNT_OF(ops), work);
}

/* A step's gradients travel during the next step. Their owner adds them in step order. */
weft_status weft_ring_run(weft_pass *pass)
{
    const weft_schedule *schedule = pass->schedule;
    const weft_local *team = &pass->team;
    void *const *blocks = pass->blocks;
    weft_work *keys_work, *grads_work = NULL;
    void *own = weft_local_pack_own(team, &schedule->recv_keys[0], blocks[0]);

    weft_local_begin(team);
    for (size_t step = 0; step < steps_of(pass); step++) {
        const weft_status status = post_keys(pass, step + 1, blocks[1 - step % 2], &keys_work);

        if (status == WEFT_OK)
            weft_local_attend(team, &schedule->recv_keys[step], step > 0 ? blocks[step % 2] : own,
                              pass->grads[step % 2]);
        WEFT_TRY(weft_pass_wait(pass, keys_work, weft_pass_wait(pass, grads_work, status)));
        if (!team->backward)
            continue;
        if (step != 1)
            weft_local_add_grads(team, &schedule->send_keys[step > 0 ? step - 1 : 0],
                                 step > 0 ? pass->arriving : pass->grads[0]);
        if (step > 0)
            WEFT_TRY(post_grads(pass, step, &grads_work));
    }
    WEFT_TRY(weft_pass_wait(pass, grads_work, WEFT_OK));
    if (team->backward && steps_of(pass) > 1)
        weft_local_add_grads(team, &schedule->send_keys[steps_of(pass) - 1], pass->arriving);
    return WEFT_OK;
}
