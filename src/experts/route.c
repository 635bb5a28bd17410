/* Making a route. The ranks gather the count matrix, and then each token's ids go to its experts'
 * ranks, which sort them into rows. */
#include "experts/route.h"

#include "base/settings.h"
#include "group/submit.h"

#include <weft/collectives.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *const name = weft_call_shapes[WEFT_CALL_ROUTE].name;

int64_t weft_first_expert(int64_t experts, int rank, int ranks)
{
    if (experts < 0 || ranks < 1 || rank < 0 || rank > ranks)
        return -1;
    return (int64_t)weft_span_part((weft_span){0, (size_t)experts}, (size_t)rank, (size_t)ranks)
        .start;
}

static int64_t rank_of(int64_t expert, int64_t experts, int ranks)
{
    const int64_t each = experts / ranks, longer = experts % ranks;
    return expert < longer * (each + 1) ? expert / (each + 1) : (expert - longer) / each;
}

static weft_status read_options(const weft_route_options *given, weft_route_options *options)
{
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "options is NULL");
    WEFT_TRY(weft_read_options(given, options, sizeof *options, "options"));
    WEFT_TRY(weft_check_range("experts", options->experts, 1, WEFT_MAX_EXPERTS));
    WEFT_TRY(weft_check_range("choices", options->choices, 1, WEFT_MAX_EXPERTS));
    WEFT_TRY(weft_check_range("tokens", options->tokens, 0, INT32_MAX / options->choices));
    if (options->tokens > 0 && !options->expert_ids)
        return weft_fail(WEFT_ERR_INVALID, "expert_ids is NULL, but there are %" PRId64 " tokens",
                         options->tokens);
    for (int64_t i = 0; i < options->tokens * options->choices; i++)
        if (options->expert_ids[i] < 0 || options->expert_ids[i] >= options->experts)
            return weft_fail(WEFT_ERR_INVALID,
                             "expert_ids[%" PRId64 "][%" PRId64 "] is %" PRId64
                             ", but must be from 0 to %" PRId64,
                             i / options->choices, i % options->choices, options->expert_ids[i],
                             options->experts - 1);
    return WEFT_OK;
}

static weft_status allocate(int64_t **table, size_t count)
{
    *table = weft_calloc((count + 1) * sizeof **table, "a route");
    return *table ? WEFT_OK : WEFT_ERR_RESOURCE;
}

/* Inserts `value` into an ascending list of `*count`, unless it is there. */
static void insert(int64_t *list, size_t *count, int64_t value)
{
    size_t at = *count;

    while (at > 0 && list[at - 1] > value)
        at--;
    if (at > 0 && list[at - 1] == value)
        return;
    memmove(list + at + 1, list + at, ((*count)++ - at) * sizeof *list);
    list[at] = value;
}

/* Fills this rank's row of the matrix. `sent_as` holds each token's ranks for now. */
static weft_status count_sent(weft_route *self, const weft_route_options *options)
{
    const size_t rank = (size_t)self->group->rank, ranks = (size_t)self->group->size;

    self->tokens = (size_t)options->tokens;
    self->choices = (size_t)options->choices;
    self->experts = weft_span_part((weft_span){0, (size_t)options->experts}, rank, ranks);
    WEFT_TRY(allocate(&self->matrix, ranks * ranks));
    WEFT_TRY(allocate(&self->sent_as, self->tokens * self->choices));
    for (size_t first = 0; first < self->tokens * self->choices; first += self->choices) {
        int64_t *peers = self->sent_as + first;
        size_t count = 0;

        for (size_t i = first; i < first + self->choices; i++)
            insert(peers, &count, rank_of(options->expert_ids[i], options->experts, (int)ranks));
        for (size_t i = 0; i < count; i++)
            self->matrix[rank * ranks + (size_t)peers[i]]++;
        for (size_t i = count; i < self->choices; i++)
            peers[i] = -1;
    }
    return WEFT_OK;
}

static weft_status gather_matrix(weft_route *self, const weft_route_options *options)
{
    static const weft_field fields[] = {{.name = "experts"}, {.name = "choices"}};
    const int64_t values[] = {options->experts, options->choices};
    const size_t ranks = (size_t)self->group->size;
    weft_call call = {WEFT_CALL_ROUTE,
                      WEFT_INT64,
                      .src = (char *)(self->matrix + (size_t)self->group->rank * ranks),
                      .dst = (char *)self->matrix,
                      .count = ranks,
                      .table = values,
                      .table_count = WEFT_COUNT_OF(values),
                      .fields = fields};

    WEFT_TRY(weft_group_submit(self->group, &call, NULL, NULL));
    self->sequence = call.sequence;
    return WEFT_OK;
}

/* `next` has room for an entry a rank. */
static weft_status number_sent(weft_route *self, int64_t *next)
{
    const size_t rank = (size_t)self->group->rank, ranks = (size_t)self->group->size;

    for (size_t peer = 0; peer < ranks; peer++) {
        const size_t sent = (size_t)self->matrix[rank * ranks + peer];
        if (peer == rank) {
            self->own_sent = (weft_span){self->sent, sent};
            self->own_received = (weft_span){self->received, sent};
        }
        next[peer] = (int64_t)self->sent;
        self->sent += sent;
        self->received += (size_t)self->matrix[peer * ranks + rank];
    }
    WEFT_TRY(allocate(&self->token_of, self->sent));
    WEFT_TRY(allocate(&self->row_of, self->received * self->choices));
    WEFT_TRY(allocate(&self->counts, 2 * self->experts.count));
    for (size_t i = 0; i < self->tokens * self->choices; i++) {
        if (self->sent_as[i] < 0)
            continue;
        self->sent_as[i] = next[self->sent_as[i]]++;
        self->token_of[self->sent_as[i]] = (int64_t)(i / self->choices);
    }
    return WEFT_OK;
}

static weft_status exchange(const weft_route *self, bool back, bool with_own, weft_buffer outgoing,
                            weft_buffer incoming, size_t count, int64_t *matrix)
{
    const size_t ranks = (size_t)self->group->size;

    for (size_t from = 0; from < ranks; from++)
        for (size_t to = 0; to < ranks; to++)
            matrix[back ? to * ranks + from : from * ranks + to] =
                from != to || with_own ? self->matrix[from * ranks + to] * (int64_t)count : 0;
    return weft_all_to_all_vc(self->group, outgoing, incoming, matrix, ranks * ranks, NULL);
}

weft_status weft_route_exchange(const weft_route *route, bool back, weft_dtype dtype, size_t count,
                                void *outgoing, void *incoming, int64_t *matrix)
{
    const size_t sent = (route->sent - route->own_sent.count) * count;
    const size_t received = (route->received - route->own_received.count) * count;

    return exchange(route, back, false, (weft_buffer){outgoing, back ? received : sent, dtype},
                    (weft_buffer){incoming, back ? sent : received, dtype}, count, matrix);
}

/* A counting sort, which turns the ids in `row_of` into rows. */
static void sort_rows(weft_route *self)
{
    int64_t *const end = self->row_of + self->received * self->choices;
    int64_t *next = self->counts + self->experts.count;

    for (int64_t *id = self->row_of; id < end; id++) {
        const size_t local = (size_t)*id - self->experts.start;
        *id = local < self->experts.count ? (int64_t)local : -1;
        if (*id >= 0)
            self->counts[local]++;
    }
    for (size_t expert = 0; expert < self->experts.count; expert++) {
        next[expert] = (int64_t)self->rows;
        self->rows += (size_t)self->counts[expert];
    }
    for (int64_t *id = self->row_of; id < end; id++)
        *id = *id >= 0 ? next[*id]++ : -1;
}

static weft_status find_rows(weft_route *self, const int64_t *expert_ids)
{
    const size_t ranks = (size_t)self->group->size, choices = self->choices;
    int64_t *scratch = NULL, *ids = NULL;
    weft_status status = allocate(&scratch, ranks * ranks);

    if (status == WEFT_OK && (status = number_sent(self, scratch)) == WEFT_OK)
        status = allocate(&ids, self->sent * choices);
    if (status != WEFT_OK) {
        free(scratch);
        return weft_group_refuse(self->group, name, status);
    }
    for (size_t i = 0; i < self->sent; i++)
        memcpy(ids + i * choices, expert_ids + (size_t)self->token_of[i] * choices,
               choices * sizeof *ids);
    status = exchange(self, false, true, (weft_buffer){ids, self->sent * choices, WEFT_INT64},
                      (weft_buffer){self->row_of, self->received * choices, WEFT_INT64}, choices,
                      scratch);
    if (status == WEFT_OK)
        sort_rows(self);
    free(scratch);
    free(ids);
    return status;
}

static weft_status build(weft_route *self, const weft_route_options *given)
{
    weft_route_options options;
    weft_status status = read_options(given, &options);

    if (status != WEFT_OK || (status = count_sent(self, &options)) != WEFT_OK)
        return weft_group_refuse(self->group, name, status);
    WEFT_TRY(gather_matrix(self, &options));
    return find_rows(self, options.expert_ids);
}

weft_status weft_route_create(weft_group *group, const weft_route_options *options,
                              weft_route **route)
{
    if (route)
        *route = NULL;
    WEFT_TRY(weft_group_check(group, name));
    if (!route)
        return weft_group_refuse(group, name, weft_fail(WEFT_ERR_INVALID, "route is NULL"));
    weft_route *self = weft_calloc(sizeof *self, "a route");
    if (!self)
        return weft_group_refuse(group, name, WEFT_ERR_RESOURCE);
    self->group = group;
    const weft_status status = build(self, options);
    if (status == WEFT_OK)
        *route = self;
    else
        weft_route_destroy(self);
    return status;
}

void weft_route_destroy(weft_route *route)
{
    if (!route)
        return;
    free(route->counts);
    free(route->matrix);
    free(route->token_of);
    free(route->sent_as);
    free(route->row_of);
    free(route);
}

weft_status weft_route_get_tables(const weft_route *route, weft_route_tables *tables)
{
    if (!route)
        return weft_fail(WEFT_ERR_INVALID, "route_get_tables: route is NULL");
    WEFT_TRY(weft_in("route_get_tables", weft_check_results(tables, "tables")));
    const weft_route_tables all = {
        sizeof all,     (int64_t)route->rows, (int64_t)route->experts.count, route->counts,
        route->matrix,  (int64_t)route->sent, (int64_t)route->received,      route->token_of,
        route->sent_as, route->row_of};
    weft_write_results(tables, &all, sizeof all);
    return WEFT_OK;
}
