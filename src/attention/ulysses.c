/* Ulysses' all-to-all: a team exchanges all heads of a rank's tokens for some heads of all tokens.
 *
 * The members divide the heads of the whole batch, evenly or not. A KV head goes to every member
 * that has one of its query heads, and each returns a part of its gradient. */
#include "attention/pass.h"

/* What one member and this rank exchange of one tensor. Each side is [token][head][width]. */
typedef struct peer_part {
    int rank;
    weft_span heads;  /* the peer's */
    weft_view theirs; /* the message with this rank's tokens of those heads */
    size_t tokens;    /* the peer's */
    weft_view mine;   /* this rank's heads of those tokens, in the team's tensor */
    size_t my_heads;
} peer_part;

static weft_roles roles_of(const weft_pass *pass, bool results)
{
    if (pass->own.backward)
        return results ? WEFT_BACKWARD_RESULTS : WEFT_BACKWARD_INPUTS;
    return results ? WEFT_FORWARD_RESULTS : WEFT_FORWARD_INPUTS;
}

static weft_span heads_of(const weft_pass *pass, weft_role role, size_t member)
{
    const weft_span heads = weft_heads_of(&pass->own.shape, member, pass->choice.team_size);
    return weft_roles_have(WEFT_KEY_ROLES, role) ? weft_kv_heads_of(&pass->own.shape, heads)
                                                 : heads;
}

static size_t team_rank(const weft_pass *pass)
{
    return (size_t)pass->plan->group->rank % pass->choice.team_size;
}

static weft_view take_view(const weft_view *like, size_t heads, size_t tokens, weft_arena *arena)
{
    void *data =
        weft_arena_take(arena, tokens * heads * like->width * weft_dtype_size(like->dtype));
    return weft_view_by_token(data, like->dtype, heads, like->width);
}

/* Every loop over `messages` calls this in the same order, and so gets the same memory. */
static peer_part peer_part_of(const weft_pass *pass, weft_role role, size_t member,
                              weft_arena *messages)
{
    const weft_shards *shards = &pass->plan->shards;
    const size_t first = (size_t)pass->plan->group->rank - team_rank(pass);
    const weft_span heads = heads_of(pass, role, member);
    const weft_view mine = pass->team.views[role];

    return (peer_part){
        .rank = (int)(first + member),
        .heads = heads,
        .theirs = member == team_rank(pass)
                      ? (weft_view){0}
                      : take_view(&pass->own.views[role], heads.count, pass->own.keys, messages),
        .tokens = weft_shard_of(shards, first + member, 1).tokens,
        .mine = weft_view_after(mine, 0, weft_shard_of(shards, first, member).tokens),
        .my_heads = heads_of(pass, role, team_rank(pass)).count,
    };
}

static size_t message_bytes(const weft_pass *pass, bool results)
{
    weft_arena measure = {0};

    for (weft_role role = WEFT_Q; role < WEFT_ROLES; role++)
        for (size_t member = 0; member < pass->choice.team_size; member++)
            if (weft_roles_have(roles_of(pass, results), role) && member != team_rank(pass))
                take_view(&pass->own.views[role], heads_of(pass, role, member).count,
                          pass->own.keys, &measure);
    return measure.used;
}

void weft_ulysses_lay_out(weft_pass *pass, weft_arena *arena)
{
    weft_local *team = &pass->team;

    team->heads = heads_of(pass, WEFT_Q, team_rank(pass));
    team->kv_heads = heads_of(pass, WEFT_K, team_rank(pass));
    team->keys = team->queries.tokens;
    for (weft_role role = WEFT_Q; role < WEFT_ROLES; role++)
        if (weft_roles_have(roles_of(pass, false) | roles_of(pass, true), role))
            team->views[role] =
                take_view(&pass->own.views[role], heads_of(pass, role, team_rank(pass)).count,
                          team->keys, arena);
    pass->messages =
        weft_arena_take(arena, weft_max(message_bytes(pass, false), message_bytes(pass, true)));
    pass->ops = weft_arena_take(arena, pass->choice.team_size * WEFT_ROLES * 2 * sizeof *pass->ops);
}

static weft_p2p_op op_of(bool sends, weft_view view, size_t heads, size_t tokens, int peer)
{
    return (weft_p2p_op){
        sends ? WEFT_SEND : WEFT_RECV, {view.data, tokens * heads * view.width, view.dtype}, peer};
}

/* Packs this rank's inputs, or adds up its results in the order of the members. */
static void visit_messages(const weft_pass *pass, bool results)
{
    weft_arena messages = {pass->messages, SIZE_MAX};
    const weft_local *own = &pass->own;

    for (weft_role role = WEFT_Q; role < WEFT_ROLES; role++) {
        if (!weft_roles_have(roles_of(pass, results), role))
            continue;
        for (size_t member = 0; member < pass->choice.team_size; member++) {
            const peer_part next = peer_part_of(pass, role, member, &messages);
            const weft_view whole = weft_view_after(own->views[role], next.heads.start, 0);
            const weft_view part = member == team_rank(pass) ? next.mine : next.theirs;

            if (!results)
                weft_view_copy(own->shape.compute, part, whole, next.heads.count, own->keys);
            else if (role == WEFT_LSE)
                weft_view_copy(own->shape.compute, whole, part, next.heads.count, own->keys);
            else
                weft_view_add(own->shape.compute, whole, part, next.heads.count, own->keys);
        }
    }
}

static weft_status exchange(const weft_pass *pass, bool results)
{
    weft_arena messages = {pass->messages, SIZE_MAX};
    size_t count = 0;
    weft_work *work;

    for (weft_role role = WEFT_Q; role < WEFT_ROLES; role++) {
        for (size_t member = 0; member < pass->choice.team_size; member++) {
            if (!weft_roles_have(roles_of(pass, results), role) || member == team_rank(pass))
                continue;
            const peer_part next = peer_part_of(pass, role, member, &messages);
            pass->ops[count++] = op_of(results, next.mine, next.my_heads, next.tokens, next.rank);
            pass->ops[count++] =
                op_of(!results, next.theirs, next.heads.count, pass->own.keys, next.rank);
        }
    }
    WEFT_TRY(weft_pass_post(pass, WEFT_ULYSSES_TAG, pass->ops, count, &work));
    return weft_pass_wait(pass, work, WEFT_OK);
}

weft_status weft_ulysses_inputs(const weft_pass *pass)
{
    visit_messages(pass, false);
    return exchange(pass, false);
}

weft_status weft_ulysses_results(const weft_pass *pass)
{
    WEFT_TRY(exchange(pass, true));
    weft_local_begin(&pass->own);
    visit_messages(pass, true);
    return WEFT_OK;
}
