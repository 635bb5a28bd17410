/* Decoding. The keys stay on their ranks. Each tile of keys gives a partial result, a rank merges
 * its tiles' in order, and after an all-gather every rank merges the ranks' in order. */
#include "attention/shape.h"
#include "base/arena.h"
#include "base/settings.h"
#include "group/submit.h"
#include "heap/workspace.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

/* Reading fewer takes less time than waking the threads. */
enum { MIN_SHARED_ELEMENTS = 1 << 16 };

/* A row is one head of one query. Rows are numbered as in [batch, heads, queries]. */
typedef struct decoder {
    weft_decode_step step;
    weft_shape shape;
    weft_view views[WEFT_ROLES];
    size_t ranks, window; /* 0: none */
    size_t rows, partial_bytes;
    weft_span keys; /* those that any row may see */
    size_t tiles;   /* of those keys */

    void *workspace; /* holds the arrays below */
    int32_t *counted;
    char *of_tiles; /* [rows][tiles] partials */
    char *of_ranks; /* [ranks][rows] partials */
} decoder;

static weft_status check_positions(const weft_decode_step *step, size_t ranks)
{
    const int32_t *positions = step->key_positions;
    int ascends = 1;

    if (!positions && ranks > 1 && step->keys > 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "key_positions is NULL, but on %zu ranks it must place the keys", ranks);
    if (!positions || step->keys == 0)
        return WEFT_OK;
    WEFT_TRY(weft_check_range("key_positions[0]", positions[0], 0, INT32_MAX));
    for (int64_t key = 1; key < step->keys; key++) /* without a branch, so that it vectorises */
        ascends &= positions[key - 1] < positions[key];
    for (int64_t key = 1; !ascends; key++)
        if (positions[key - 1] >= positions[key])
            return weft_fail(WEFT_ERR_INVALID,
                             "key_positions[%" PRId64 "] is %d after %d, but they must rise", key,
                             positions[key], positions[key - 1]);
    return WEFT_OK;
}

static weft_status read_arguments(decoder *self, const weft_decode_step *given,
                                  const weft_attention_args *given_args)
{
    weft_decode_step *step = &self->step;
    weft_attention_args args;
    float unwanted_lse;

    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "step is NULL");
    WEFT_TRY(weft_read_options(given, step, sizeof *step, "step"));
    step->queries = step->queries != 0 ? step->queries : 1;
    WEFT_TRY(weft_check_range("queries", step->queries, 1, WEFT_MAX_DECODE_QUERIES));
    WEFT_TRY(weft_check_range("position", step->position, 0, INT32_MAX - step->queries));
    WEFT_TRY(weft_check_range("keys", step->keys, 0, INT32_MAX));
    WEFT_TRY(check_positions(step, self->ranks));
    const size_t queries = (size_t)step->queries, keys = (size_t)step->keys;

    WEFT_TRY(weft_shape_read(&self->shape, given_args, &args, queries * (keys + 1), 1));
    WEFT_TRY(weft_check_range("window", args.window, WEFT_NO_WINDOW, INT64_MAX));
    if (args.dropout != 0)
        return weft_fail(WEFT_ERR_INVALID, "dropout is %g, but decoding has none", args.dropout);
    self->window = args.window > 0 ? (size_t)args.window : 0;
    float *const lse = args.lse;
    args.lse = lse ? lse : &unwanted_lse;
    WEFT_TRY(weft_shape_views(&self->shape, &args, false, queries, keys, self->views));
    self->views[WEFT_LSE].data = (char *)lse;
    return WEFT_OK;
}

/* How many of this rank's keys lie before `position`. */
static size_t keys_before(const decoder *self, int64_t position)
{
    const int32_t *positions = self->step.key_positions;
    size_t low = 0, high = (size_t)self->step.keys;

    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((positions ? positions[middle] : (int64_t)middle) < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The keys that any of the `queries` sees, in a row that begins at `first_position`. */
static weft_span keys_seen(const decoder *self, weft_span queries, int64_t first_position)
{
    const int64_t position = self->step.position + (int64_t)queries.start;
    const int64_t oldest = self->window > 0 ? position + 1 - (int64_t)self->window : 0;
    const size_t first = keys_before(self, oldest > first_position ? oldest : first_position);
    const size_t end = keys_before(self, position + (int64_t)queries.count);

    return (weft_span){first, weft_max(first, end) - first};
}

static void lay_out(decoder *self, weft_arena *arena)
{
    const bool counts = !self->step.key_positions && self->shape.scores.alibi_slopes;

    self->of_tiles = weft_arena_take(arena, self->rows * self->tiles * self->partial_bytes);
    self->of_ranks = weft_arena_take(arena, self->ranks * self->rows * self->partial_bytes);
    if (counts)
        self->counted = weft_arena_take(arena, (size_t)self->step.keys * sizeof(int32_t));
}

static weft_status prepare(decoder *self, const weft_decode_step *step,
                           const weft_attention_args *args)
{
    weft_arena measure = {0};

    WEFT_TRY(read_arguments(self, step, args));
    self->rows = self->shape.batch * self->shape.heads * (size_t)self->step.queries;
    self->partial_bytes = sizeof(weft_decode_sums) + self->shape.value_size * sizeof(float);
    self->keys = keys_seen(self, (weft_span){0, (size_t)self->step.queries}, 0);
    self->tiles = weft_divide_up(self->keys.count, WEFT_DECODE_KEYS);

    const weft_shape *shape = &self->shape;
    if (shape->batch * shape->kv_heads * self->keys.count * (shape->head_size + shape->value_size) <
        MIN_SHARED_ELEMENTS)
        self->shape.compute.threads = 1;

    lay_out(self, &measure);
    if (!(self->workspace = weft_workspace_take(WEFT_FOR_ATTENTION, measure.used)))
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", measure.used);
    lay_out(self, &(weft_arena){self->workspace, measure.used});
    for (int32_t key = 0; self->counted && key < self->step.keys; key++)
        self->counted[key] = key;
    return WEFT_OK;
}

static weft_decode_sums *partial_at(const decoder *self, char *partials, size_t index)
{
    return (weft_decode_sums *)(partials + index * self->partial_bytes);
}

static void clear(const decoder *self, weft_decode_sums *partial)
{
    memset(partial, 0, self->partial_bytes);
    partial->base = -FLT_MAX;
}

/* `rows` share the head `kv_head`, which is numbered on from one batch row to the next. */
static void attend(const decoder *self, size_t kv_head, weft_span rows, size_t tile_index)
{
    const weft_shape *shape = &self->shape;
    const size_t queries = (size_t)self->step.queries;
    const int32_t *starts = self->step.first_positions;
    const int32_t *positions = self->counted ? self->counted : self->step.key_positions;
    const int64_t start = starts ? starts[kv_head / shape->kv_heads] : 0;
    const weft_span keys = weft_span_overlap(
        weft_span_window(self->keys, tile_index * WEFT_DECODE_KEYS, WEFT_DECODE_KEYS),
        keys_seen(self, (weft_span){0, queries}, start));
    weft_decode_tile tile = {shape->dtype,
                             shape->head_size,
                             shape->value_size,
                             (float)shape->scale,
                             (float)shape->scores.softcap,
                             keys.count,
                             weft_view_rows(&self->views[WEFT_K], kv_head),
                             weft_view_rows(&self->views[WEFT_V], kv_head),
                             positions ? positions + keys.start : NULL,
                             rows.count};

    for (size_t i = 0, row = rows.start; i < rows.count; i++, row++) {
        const size_t head = row / queries, query = row % queries;
        const weft_span seen =
            queries == 1 ? keys
                         : weft_span_overlap(keys, keys_seen(self, (weft_span){query, 1}, start));
        const float *slopes = shape->scores.alibi_slopes;

        tile.rows[i] =
            (weft_decode_row){weft_row(weft_view_rows(&self->views[WEFT_Q], head), query),
                              {seen.count > 0 ? seen.start - keys.start : 0, seen.count},
                              (int32_t)(self->step.position + (int64_t)query),
                              slopes ? slopes[head % shape->heads] : 0,
                              partial_at(self, self->of_tiles, row * self->tiles + tile_index)};
        if (keys.count == 0)
            clear(self, tile.rows[i].result);
    }
    tile.k.data = weft_row(tile.k, keys.start);
    tile.v.data = weft_row(tile.v, keys.start);
    if (keys.count > 0)
        shape->compute.kernels->decode(&tile);
}

/* Merges `count` partials that lie `stride` partials apart, and a key of score `sink` and no value.
 */
static void merge(const decoder *self, weft_decode_sums *merged, char *partials, size_t count,
                  size_t stride, float sink)
{
    clear(self, merged);
    merged->base = fmaxf(merged->base, sink);
    for (size_t i = 0; i < count; i++)
        merged->base = fmaxf(merged->base, partial_at(self, partials, i * stride)->base);
    merged->sum = expf(sink - merged->base);
    for (size_t i = 0; i < count; i++) {
        const weft_decode_sums *each = partial_at(self, partials, i * stride);
        const float factor = expf(each->base - merged->base);

        merged->sum += factor * each->sum;
        self->shape.compute.kernels->axpy(WEFT_FLOAT32, merged->out, factor, each->out,
                                          self->shape.value_size);
    }
}

static void attend_to_own_keys(const decoder *self, char *results)
{
    const weft_shape *shape = &self->shape;
    const size_t kv_heads = shape->batch * shape->kv_heads;
    const size_t rows = shape->heads / shape->kv_heads * (size_t)self->step.queries;
    const size_t parts = weft_divide_up(rows, WEFT_DECODE_ROWS);

#pragma omp parallel num_threads(shape->compute.threads)
    {
#pragma omp for schedule(guided)
        for (size_t task = 0; task < kv_heads * self->tiles * parts; task++) {
            const size_t kv_head = task / parts / self->tiles;
            attend(self, kv_head,
                   weft_span_part((weft_span){kv_head * rows, rows}, task % parts, parts),
                   task / parts % self->tiles);
        }
#pragma omp for
        for (size_t row = 0; row < self->rows; row++)
            merge(self, partial_at(self, results, row),
                  (char *)partial_at(self, self->of_tiles, row * self->tiles), self->tiles, 1,
                  -INFINITY);
    }
}

/* The ranks' arguments are compared in the same round. */
static weft_status gather_partials(const decoder *self, weft_group *group, const char *own)
{
    static const weft_field fields[] = {
        {.name = "position"}, {"first_positions", WEFT_FIELD_DIGEST}, WEFT_SHAPE_FIELD_LIST};
    const int32_t *starts = self->step.first_positions;
    int64_t values[WEFT_COUNT_OF(fields)] = {self->step.position};
    weft_call call = {WEFT_CALL_ATTENTION_DECODE,
                      WEFT_FLOAT32,
                      .src = own,
                      .dst = self->of_ranks,
                      .count = self->rows * self->partial_bytes / sizeof(float),
                      .table = values,
                      .table_count = WEFT_COUNT_OF(values),
                      .fields = fields};

    for (size_t row = 0; row < self->shape.batch; row++)
        values[1] = (int64_t)weft_hash((uint64_t)values[1], starts ? (uint64_t)starts[row] : 0);
    weft_shape_values(&self->shape, self->window, values + 2);
    return weft_group_submit(group, &call, NULL, NULL);
}

static void write_results(const decoder *self)
{
    const weft_shape *shape = &self->shape;
    const size_t queries = (size_t)self->step.queries;
    float *lse = (float *)self->views[WEFT_LSE].data;
    union {
        weft_decode_sums partial;
        float room[2 + WEFT_MAX_HEAD_SIZE];
    } storage;
    weft_decode_sums *whole = &storage.partial;

    for (size_t row = 0; row < self->rows; row++) {
        const size_t head = row / queries;

        merge(self, whole, (char *)partial_at(self, self->of_ranks, row), self->ranks, self->rows,
              shape->scores.sinks ? shape->scores.sinks[head % shape->heads] : -INFINITY);
        const float sum = whole->sum, factor = sum == 0 ? 0 : 1 / sum;
        for (size_t i = 0; i < shape->value_size; i++)
            whole->out[i] *= factor;
        shape->compute.kernels->narrow(
            shape->result_dtype,
            weft_row(weft_view_rows(&self->views[WEFT_OUT], head), row % queries), whole->out,
            shape->value_size);
        if (lse)
            lse[row] = whole->base + logf(sum);
    }
}

static weft_status run(decoder *self, weft_group *group)
{
    char *own =
        (char *)partial_at(self, self->of_ranks, group ? (size_t)group->rank * self->rows : 0);

    attend_to_own_keys(self, own);
    WEFT_TRY(group ? gather_partials(self, group, own) : WEFT_OK);
    write_results(self);
    return WEFT_OK;
}

weft_status weft_attention_decode(weft_group *group, const weft_decode_step *step,
                                  const weft_attention_args *args)
{
    const char *name = weft_call_shapes[WEFT_CALL_ATTENTION_DECODE].name;
    decoder self = {.ranks = 1};
    const weft_kernels *kernels;

    WEFT_TRY(group ? weft_group_check(group, name) : weft_in(name, weft_kernels_select(&kernels)));
    if (group) {
        self.ranks = (size_t)group->size;
        kernels = group->kernels;
    }
    weft_status status = prepare(&self, step, args);
    self.shape.compute.kernels = kernels;
    if (status == WEFT_OK)
        status = run(&self, group);
    else
        status = group ? weft_group_refuse(group, name, status) : weft_in(name, status);
    weft_workspace_give_back(WEFT_FOR_ATTENTION, self.workspace);
    return status;
}
