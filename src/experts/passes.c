/* Dispatch, combine and the combine's gradients. Only tokens that change their rank pass through
 * the workspace: the others are read where they lie. */
#include "base/arena.h"
#include "base/dtype.h"
#include "base/settings.h"
#include "base/threads.h"
#include "experts/route.h"
#include "heap/workspace.h"

#include <string.h>

enum {
    MIN_SHARED_BYTES = 128 << 10, /* fewer take less time than waking the threads */
    SUM_FLOATS = 2048,            /* of a row at a time, so that a sum stays in the first cache */
};

/* An item for each token that changes its rank, on the token's rank and on the expert's. */
typedef struct message {
    weft_dtype dtype;
    size_t count, bytes; /* of an item */
    char *at_token, *at_expert;
} message;

typedef struct pass {
    const weft_route *route;
    weft_call_kind kind;
    weft_experts_args args;
    const weft_kernels *kernels;
    size_t threads, width, row_bytes;

    void *workspace; /* holds the arrays below */
    int64_t *matrix;
    message data, weights;
    float *own_grad_weights; /* [choices] for each token that stays */
} pass;

/* ---- Arguments */

static weft_status check_array(const char *name, const void *data, size_t count, size_t alignment)
{
    if (count > 0 && (!data || (uintptr_t)data % alignment != 0))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is at %p, but must be aligned memory for %zu elements", name, data,
                         count);
    return WEFT_OK;
}

static weft_status check_arrays(const pass *self)
{
    const weft_experts_args *args = &self->args;
    const weft_route *route = self->route;
    const size_t bytes = weft_dtype_size(args->dtype), weights = route->tokens * route->choices;
    const size_t of_tokens = route->tokens * self->width, of_rows = route->rows * self->width;
    const bool is_backward = self->kind == WEFT_CALL_COMBINE_BACKWARD;
    const void *tokens = is_backward ? args->grad_tokens : args->tokens;
    const void *rows = is_backward ? args->grad_rows : args->rows;

    WEFT_TRY(check_array(is_backward ? "grad_tokens" : "tokens", tokens, of_tokens, bytes));
    WEFT_TRY(check_array(is_backward ? "grad_rows" : "rows", rows, of_rows, bytes));
    if (of_tokens > 0 && of_rows > 0 && (uintptr_t)tokens < (uintptr_t)rows + of_rows * bytes &&
        (uintptr_t)rows < (uintptr_t)tokens + of_tokens * bytes)
        return weft_fail(WEFT_ERR_INVALID, "the tokens and the rows overlap, but must be apart");
    if (args->is_weighted)
        WEFT_TRY(check_array("weights", args->weights, weights, sizeof(float)));
    if (!args->has_grad_weights)
        return WEFT_OK;
    WEFT_TRY(check_array("rows", args->rows, of_rows, bytes));
    return check_array("grad_weights", args->grad_weights, weights, sizeof(float));
}

static weft_status read_arguments(pass *self, const weft_experts_args *given)
{
    weft_experts_args *args = &self->args;

    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(given, args, sizeof *args, "args"));
    WEFT_TRY(weft_check_range("width", args->width, 0, 1 << 24));
    WEFT_TRY(weft_threads_read(args->threads, &self->threads));
    const weft_dtype dtype = args->dtype != 0 ? (weft_dtype)args->dtype : WEFT_FLOAT32;
    const bool sums = self->kind != WEFT_CALL_DISPATCH;
    if (weft_dtype_size(dtype) == 0)
        return weft_fail(WEFT_ERR_INVALID, "dtype is %d, which is no weft_dtype", args->dtype);
    if (sums && dtype != WEFT_FLOAT32 && dtype != WEFT_BFLOAT16 && dtype != WEFT_FLOAT16)
        return weft_fail(WEFT_ERR_INVALID,
                         "the type is %s, but must be float32, bfloat16 or float16",
                         weft_dtype_name(dtype));
    args->dtype = (int32_t)dtype;
    args->is_weighted = sums && args->is_weighted;
    args->has_grad_weights = self->kind == WEFT_CALL_COMBINE_BACKWARD && args->has_grad_weights;
    self->width = (size_t)args->width;
    self->row_bytes = self->width * weft_dtype_size(dtype);
    if ((self->route->tokens + self->route->rows) * self->row_bytes < MIN_SHARED_BYTES)
        self->threads = 1;
    return check_arrays(self);
}

static message take_message(const weft_route *route, weft_arena *arena, weft_dtype dtype,
                            size_t count)
{
    message taken = {dtype, count, count * weft_dtype_size(dtype)};

    taken.at_token = weft_arena_take(arena, (route->sent - route->own_sent.count) * taken.bytes);
    taken.at_expert =
        weft_arena_take(arena, (route->received - route->own_received.count) * taken.bytes);
    return taken;
}

static void lay_out(pass *self, weft_arena *arena)
{
    const weft_route *route = self->route;
    const size_t ranks = (size_t)route->group->size;
    const weft_dtype dtype = self->kind == WEFT_CALL_COMBINE ? WEFT_FLOAT32 : self->args.dtype;

    self->matrix = weft_arena_take(arena, ranks * ranks * sizeof *self->matrix);
    self->data = take_message(route, arena, dtype, self->width);
    self->weights = take_message(route, arena, WEFT_FLOAT32, route->choices);
    self->own_grad_weights = weft_arena_take(arena, route->own_sent.count * self->weights.bytes);
}

static weft_status prepare(pass *self, const weft_experts_args *args)
{
    weft_arena measure = {0};

    WEFT_TRY(read_arguments(self, args));
    lay_out(self, &measure);
    if (!(self->workspace = weft_workspace_take(WEFT_FOR_EXPERTS, measure.used)))
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", measure.used);
    lay_out(self, &(weft_arena){self->workspace, SIZE_MAX});
    return WEFT_OK;
}

static weft_status agree(const pass *self)
{
    static const weft_field fields[] = {{.name = "the route (the number of the call that made it)"},
                                        {.name = "width"},
                                        {"type", WEFT_FIELD_DTYPE},
                                        {.name = "is_weighted"},
                                        {.name = "has_grad_weights"}};
    const weft_experts_args *args = &self->args;
    const int64_t values[] = {(int64_t)self->route->sequence, args->width, args->dtype,
                              args->is_weighted, args->has_grad_weights};

    return weft_group_agree(self->route->group, self->kind, fields, values, WEFT_COUNT_OF(values),
                            NULL);
}

/* ---- Messages */

static char *at_token(const pass *self, const message *m, size_t sent)
{
    return m->at_token + weft_route_place(self->route->own_sent, sent) * m->bytes;
}

static char *at_expert(const pass *self, const message *m, size_t received)
{
    return m->at_expert + weft_route_place(self->route->own_received, received) * m->bytes;
}

/* `items` has one for each of this rank's tokens. */
static weft_status send_to_experts(const pass *self, const message *m, const char *items)
{
    const weft_route *route = self->route;

#pragma omp parallel for num_threads(self->threads) schedule(static, 16)
    for (size_t sent = 0; sent < route->sent; sent++)
        if (!weft_route_stays(route->own_sent, sent) && m->bytes > 0)
            memcpy(at_token(self, m, sent), items + (size_t)route->token_of[sent] * m->bytes,
                   m->bytes);
    return weft_route_exchange(route, false, m->dtype, m->count, m->at_token, m->at_expert,
                               self->matrix);
}

/* The item of a received token, after that call. */
static const void *item_of(const pass *self, const message *m, const char *items, size_t received)
{
    const weft_route *route = self->route;

    if (!weft_route_stays(route->own_received, received))
        return at_expert(self, m, received);
    const size_t sent = received - route->own_received.start + route->own_sent.start;
    return items + (size_t)route->token_of[sent] * m->bytes;
}

static weft_status send_back(const pass *self, const message *m)
{
    return weft_route_exchange(self->route, true, m->dtype, m->count, m->at_expert, m->at_token,
                               self->matrix);
}

static weft_status send_weights(const pass *self)
{
    return self->args.is_weighted
               ? send_to_experts(self, &self->weights, (const char *)self->args.weights)
               : WEFT_OK;
}

static float weight_of(const pass *self, size_t received, size_t choice)
{
    if (!self->args.is_weighted)
        return 1;
    const float *weights =
        item_of(self, &self->weights, (const char *)self->args.weights, received);
    return weights[choice];
}

/* Several threads take their page faults in parallel instead. */
static void populate(const pass *self, void *output, size_t rows)
{
    if (self->threads == 1)
        weft_pages_populate(output, rows * self->row_bytes);
}

/* Some columns of a row of the call's type. */
static char *columns_of(const pass *self, const void *rows, size_t row, weft_span columns)
{
    return (char *)rows + row * self->row_bytes + columns.start * weft_dtype_size(self->args.dtype);
}

/* The columns of one sum, from `first` on. */
static weft_span part_from(const pass *self, size_t first)
{
    return weft_span_window((weft_span){0, self->width}, first, SUM_FLOATS);
}

/* ---- The passes */

static weft_status dispatch(const pass *self)
{
    const weft_route *route = self->route;
    char *rows = self->args.rows;

    if (self->width == 0)
        return WEFT_OK;
    WEFT_TRY(send_to_experts(self, &self->data, self->args.tokens));
    populate(self, rows, route->rows);
#pragma omp parallel for num_threads(self->threads)
    for (size_t i = 0; i < route->received * route->choices; i++)
        if (route->row_of[i] >= 0)
            memcpy(rows + (size_t)route->row_of[i] * self->row_bytes,
                   item_of(self, &self->data, self->args.tokens, i / route->choices),
                   self->row_bytes);
    return WEFT_OK;
}

/* The weighted sum of a received token's rows on this rank. */
static void sum_rows(const pass *self, size_t received, weft_span columns, float *sum)
{
    const int64_t *rows = self->route->row_of + received * self->route->choices;

    memset(sum, 0, columns.count * sizeof *sum);
    for (size_t choice = 0; choice < self->route->choices; choice++)
        if (rows[choice] >= 0)
            self->kernels->axpy(self->args.dtype, sum, weight_of(self, received, choice),
                                columns_of(self, self->args.rows, (size_t)rows[choice], columns),
                                columns.count);
}

static void sum_ranks(const pass *self, size_t token, weft_span columns)
{
    const weft_route *route = self->route;
    const int64_t *sent_as = route->sent_as + token * route->choices;
    _Alignas(WEFT_CACHE_LINE) float sum[SUM_FLOATS], own[SUM_FLOATS];

    memset(sum, 0, columns.count * sizeof *sum);
    for (size_t i = 0; i < route->choices && sent_as[i] >= 0; i++) {
        const size_t sent = (size_t)sent_as[i];
        const bool stays = weft_route_stays(route->own_sent, sent);

        if (stays)
            sum_rows(self, sent - route->own_sent.start + route->own_received.start, columns, own);
        self->kernels->axpy(WEFT_FLOAT32, sum, 1,
                            stays ? own
                                  : (float *)at_token(self, &self->data, sent) + columns.start,
                            columns.count);
    }
    self->kernels->narrow(self->args.dtype, columns_of(self, self->args.tokens, token, columns),
                          sum, columns.count);
}

static weft_status combine(const pass *self)
{
    const weft_route *route = self->route;

    WEFT_TRY(send_weights(self));
#pragma omp parallel for num_threads(self->threads) schedule(static, 16)
    for (size_t received = 0; received < route->received; received++)
        if (!weft_route_stays(route->own_received, received))
            for (size_t first = 0; first < self->width; first += SUM_FLOATS)
                sum_rows(self, received, part_from(self, first),
                         (float *)at_expert(self, &self->data, received) + first);
    WEFT_TRY(send_back(self, &self->data));
    populate(self, self->args.tokens, route->tokens);
#pragma omp parallel for num_threads(self->threads)
    for (size_t token = 0; token < route->tokens; token++)
        for (size_t first = 0; first < self->width; first += SUM_FLOATS)
            sum_ranks(self, token, part_from(self, first));
    return WEFT_OK;
}

/* Where the gradients of a received token's weights go. They replace the weights that came. */
static float *grad_weights_of(const pass *self, size_t received)
{
    const weft_span own = self->route->own_received;

    return weft_route_stays(own, received)
               ? self->own_grad_weights + (received - own.start) * self->route->choices
               : (float *)at_expert(self, &self->weights, received);
}

static void differentiate(const pass *self, size_t received)
{
    const weft_experts_args *args = &self->args;
    const char *grad = item_of(self, &self->data, args->grad_tokens, received);
    _Alignas(WEFT_CACHE_LINE) float scaled[SUM_FLOATS];

    for (size_t choice = 0; choice < self->route->choices; choice++) {
        const int64_t row = self->route->row_of[received * self->route->choices + choice];
        const float weight = weight_of(self, received, choice);
        float product = 0;

        for (size_t first = 0; row >= 0 && first < self->width; first += SUM_FLOATS) {
            const weft_span columns = part_from(self, first);
            const char *part = columns_of(self, grad, 0, columns);

            memset(scaled, 0, columns.count * sizeof *scaled);
            self->kernels->axpy(args->dtype, scaled, weight, part, columns.count);
            self->kernels->narrow(args->dtype,
                                  columns_of(self, args->grad_rows, (size_t)row, columns), scaled,
                                  columns.count);
            if (args->has_grad_weights)
                product += self->kernels->dot(args->dtype, part,
                                              columns_of(self, args->rows, (size_t)row, columns),
                                              columns.count);
        }
        grad_weights_of(self, received)[choice] = product;
    }
}

static weft_status combine_backward(const pass *self)
{
    const weft_route *route = self->route;

    WEFT_TRY(send_weights(self));
    WEFT_TRY(send_to_experts(self, &self->data, self->args.grad_tokens));
    populate(self, self->args.grad_rows, route->rows);
#pragma omp parallel for num_threads(self->threads)
    for (size_t received = 0; received < route->received; received++)
        differentiate(self, received);
    if (!self->args.has_grad_weights)
        return WEFT_OK;

    /* Of a token's ranks, all but the expert's give a weight the gradient 0. */
    WEFT_TRY(send_back(self, &self->weights));
    for (size_t i = 0; i < route->tokens * route->choices; i++)
        self->args.grad_weights[i] = 0;
    for (size_t sent = 0; sent < route->sent; sent++)
        self->kernels->axpy(
            WEFT_FLOAT32, self->args.grad_weights + (size_t)route->token_of[sent] * route->choices,
            1,
            weft_route_stays(route->own_sent, sent)
                ? self->own_grad_weights + (sent - route->own_sent.start) * route->choices
                : (float *)at_token(self, &self->weights, sent),
            route->choices);
    return WEFT_OK;
}

static weft_status run(const weft_route *route, const weft_experts_args *args, weft_call_kind kind,
                       weft_status (*compute)(const pass *))
{
    const char *name = weft_call_shapes[kind].name;

    if (!route)
        return weft_fail(WEFT_ERR_INVALID, "%s: route is NULL", name);
    WEFT_TRY(weft_group_check(route->group, name));
    pass self = {route, kind, .kernels = route->group->kernels};
    weft_status status = prepare(&self, args);
    status = status == WEFT_OK ? agree(&self) : weft_group_refuse(route->group, name, status);
    if (status == WEFT_OK)
        status = weft_in(name, compute(&self));
    weft_workspace_give_back(WEFT_FOR_EXPERTS, self.workspace);
    return status;
}

weft_status weft_dispatch(const weft_route *route, const weft_experts_args *args)
{
    return run(route, args, WEFT_CALL_DISPATCH, dispatch);
}

weft_status weft_combine(const weft_route *route, const weft_experts_args *args)
{
    return run(route, args, WEFT_CALL_COMBINE, combine);
}

weft_status weft_combine_backward(const weft_route *route, const weft_experts_args *args)
{
    return run(route, args, WEFT_CALL_COMBINE_BACKWARD, combine_backward);
}
