/* In step i a rank computes on the keys of the rank i teams before it, while the next step's are on
 * their way. They come straight from their owner, so only those that it needs travel at all. */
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
    size_t taken[2] = {0, 0}, given = 0; /* the most in even steps, in odd ones, and in any */

    for (size_t step = 0; step < steps_of(pass); step++) {
        taken[step % 2] = weft_max(taken[step % 2], schedule->takes[step].tokens);
        given = weft_max(given, step > 0 ? schedule->gives[step].tokens : 0);
    }
    pass->held = weft_arena_take(arena, taken[0] * key_bytes);
    pass->next = weft_arena_take(arena, taken[1] * key_bytes);
    pass->outgoing = weft_arena_take(arena, given * key_bytes);
    pass->grads[0] = weft_arena_take(arena, taken[0] * grad_bytes);
    pass->grads[1] = weft_arena_take(arena, taken[1] * grad_bytes);
    pass->arriving = weft_arena_take(arena, given * grad_bytes);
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
static weft_status fetch_keys(const weft_pass *pass, size_t step, void *block, weft_work **work)
{
    const weft_local *team = &pass->team;

    *work = NULL;
    if (step == steps_of(pass))
        return WEFT_OK;

    const weft_selection *takes = &pass->schedule->takes[step];
    const weft_selection *gives = &pass->schedule->gives[step];
    weft_p2p_op ops[] = {
        {WEFT_RECV,
         {block, weft_block_elements(team, takes->tokens), team->shape.dtype},
         rank_behind(pass, step)},
        {WEFT_SEND,
         {pass->outgoing, weft_block_elements(team, gives->tokens), team->shape.dtype},
         rank_ahead(pass, step)},
    };
    weft_local_pack(team, gives, pass->outgoing);
    return weft_pass_post(pass, WEFT_KEYS, ops, WEFT_COUNT_OF(ops), work);
}

/* Starts returning the gradients of `step` to their keys' owner. */
static weft_status return_grads(const weft_pass *pass, size_t step, weft_work **work)
{
    const size_t taken = weft_grad_floats(&pass->team, pass->schedule->takes[step].tokens);
    const size_t given = weft_grad_floats(&pass->team, pass->schedule->gives[step].tokens);
    weft_p2p_op ops[] = {
        {WEFT_RECV, {pass->arriving, given, WEFT_FLOAT32}, rank_ahead(pass, step)},
        {WEFT_SEND, {pass->grads[step % 2], taken, WEFT_FLOAT32}, rank_behind(pass, step)},
    };
    return weft_pass_post(pass, WEFT_GRADS, ops, WEFT_COUNT_OF(ops), work);
}

/* A step's gradients travel during the next, and their owner adds them in the order of the steps.
 */
weft_status weft_ring_run(weft_pass *pass)
{
    const weft_schedule *schedule = pass->schedule;
    const weft_local *team = &pass->team;
    void *const blocks[2] = {pass->held, pass->next};
    weft_work *fetch, *returning = NULL;

    weft_local_pack(team, &schedule->takes[0], blocks[0]);
    weft_local_begin(team);
    for (size_t step = 0; step < steps_of(pass); step++) {
        const weft_status status = fetch_keys(pass, step + 1, blocks[1 - step % 2], &fetch);

        if (status == WEFT_OK)
            weft_local_attend(team, &schedule->takes[step], blocks[step % 2],
                              pass->grads[step % 2]);
        WEFT_TRY(weft_pass_land(pass, fetch, weft_pass_land(pass, returning, status)));
        if (!team->backward)
            continue;
        if (step != 1)
            weft_local_add_grads(team, &schedule->gives[step > 0 ? step - 1 : 0],
                                 step > 0 ? pass->arriving : pass->grads[0]);
        if (step > 0)
            WEFT_TRY(return_grads(pass, step, &returning));
    }
    WEFT_TRY(weft_pass_land(pass, returning, WEFT_OK));
    if (team->backward && steps_of(pass) > 1)
        weft_local_add_grads(team, &schedule->gives[steps_of(pass) - 1], pass->arriving);
    return WEFT_OK;
}
