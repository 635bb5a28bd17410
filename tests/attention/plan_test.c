/* What a plan decides, what it moves, and what it refuses. */
#include "attention/layout.h"
#include "support/attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static weft_counters counters_of(const weft_test *t)
{
    weft_counters counters = {.size = sizeof counters};
    CHECK_FAILS(weft_group_counters(t->group, &(weft_counters){SIZE_MAX}), WEFT_ERR_INVALID,
                "counters.size is 1844");
    CHECK_OK(weft_group_counters(t->group, &counters));
    return counters;
}

static weft_counters traffic_of(const weft_test *t, shape s, bool backward)
{
    problem p = problem_make(t->group, s);

    if (backward)
        CHECK_OK(weft_attention_forward(p.plan, &p.args));
    const weft_counters before = counters_of(t);
    CHECK_OK((backward ? weft_attention_backward : weft_attention_forward)(p.plan, &p.args));
    const weft_counters after = counters_of(t);
    problem_free(&p);
    return (weft_counters){.collectives = after.collectives - before.collectives,
                           .exchanges = after.exchanges - before.exchanges,
                           .bytes_received = after.bytes_received - before.bytes_received};
}

static void only_needed_keys_travel(weft_test *t)
{
    const size_t others = (size_t)t->size - 1, rank = (size_t)t->rank;
    const size_t tokens = 64, key_bytes = sizeof(float) * 2 * 16;
    shape s = {1, 4, 1, 16, {.length = (int64_t)tokens * t->size, .method = WEFT_METHOD_RING}};

    CHECK_EQ(traffic_of(t, s, false).exchanges, others);
    CHECK_EQ(traffic_of(t, s, false).collectives, 1);
    CHECK_EQ(traffic_of(t, s, false).bytes_received, others * tokens * key_bytes);
    CHECK_EQ(traffic_of(t, s, true).exchanges, 2 * others);

    /* Of a rank before this one, the tail comes after all its queries. */
    s.options.causal = true;
    CHECK_EQ(traffic_of(t, s, false).exchanges, others);
    CHECK_EQ(traffic_of(t, s, false).bytes_received, (2 * others - rank) * tokens / 2 * key_bytes);

    s.options.window = 3;
    CHECK_EQ(traffic_of(t, s, false).bytes_received, rank > 0 ? 2 * key_bytes : 0);
    s.dtype = WEFT_BFLOAT16;
    CHECK_EQ(traffic_of(t, s, false).bytes_received, rank > 0 ? key_bytes : 0);

    s.options.method = WEFT_METHOD_ULYSSES;
    CHECK_EQ(traffic_of(t, s, false).exchanges, 2);
    s.options.method = WEFT_METHOD_ALL_GATHER;
    CHECK_EQ(traffic_of(t, s, false).exchanges, 0);
    CHECK_EQ(traffic_of(t, s, false).collectives, 2);
}

static void check_choice(const weft_test *t, weft_attention_options options, int64_t heads,
                         weft_method method, int team_size)
{
    const weft_attention_args args = {sizeof args, .batch = 1, .heads = heads, .head_size = 64};
    weft_attention_plan *plan;
    weft_method chosen;
    int chosen_size;

    options.size = sizeof options;
    CHECK_OK(weft_attention_plan_create(t->group, &options, &plan));
    CHECK_OK(weft_attention_choose(plan, &args, &chosen, &chosen_size));
    CHECK_EQ(chosen, method);
    CHECK_EQ(chosen_size, team_size);
    weft_attention_plan_destroy(plan);
}

static void auto_follows_the_cost_model(weft_test *t)
{
    weft_attention_options options = {.length = 32768, .causal = true};

    check_choice(t, options, 8, WEFT_METHOD_RING, 1);
    /* A contiguous layout leaves the causal work uneven, unless there are heads to share out. */
    options.layout = WEFT_LAYOUT_CONTIGUOUS;
    check_choice(t, options, 8, WEFT_METHOD_ULYSSES, 4);
    check_choice(t, options, 2, WEFT_METHOD_HYBRID, 2);
    check_choice(t, options, 1, WEFT_METHOD_RING, 1);
    options.length = 16;
    check_choice(t, options, 1, WEFT_METHOD_ALL_GATHER, 1);
    options.method = WEFT_METHOD_HYBRID;
    check_choice(t, options, 1, WEFT_METHOD_HYBRID, 2);
    options.team_size = 4;
    check_choice(t, options, 1, WEFT_METHOD_ULYSSES, 4);
}

static weft_method chosen_for(const weft_test *t, int64_t length, weft_dtype dtype, bool on_gpu)
{
    const weft_attention_options options = {sizeof options, .length = length, .causal = true};
    const weft_attention_args args = {sizeof args,     .batch = 1,       .heads = 32,
                                      .kv_heads = 8,   .head_size = 128, .dtype = (int32_t)dtype,
                                      .on_gpu = on_gpu};
    weft_attention_plan *plan;
    weft_method chosen;
    int team_size;

    CHECK_OK(weft_attention_plan_create(t->group, &options, &plan));
    CHECK_OK(weft_attention_choose(plan, &args, &chosen, &team_size));
    if (on_gpu) {
        CHECK_EQ(weft_attention_forward(plan, &args), WEFT_ERR_INVALID);
        CHECK_CONTAINS(weft_last_error(), "on_gpu is 1, but must be 0");
    }
    weft_attention_plan_destroy(plan);
    return chosen;
}

/* A GPU computes a ring step of a short sequence in less time than it waits for one. */
static void auto_knows_a_gpu(weft_test *t)
{
    CHECK_EQ(chosen_for(t, 2048, WEFT_BFLOAT16, false), WEFT_METHOD_RING);
    CHECK_EQ(chosen_for(t, 2048, WEFT_BFLOAT16, true), WEFT_METHOD_ALL_GATHER);
    CHECK_EQ(chosen_for(t, 131072, WEFT_BFLOAT16, true), WEFT_METHOD_RING);
}

static void head_tail_is_pytorchs(weft_test *t)
{
    static const int64_t want[2][4] = {{0, 1, 6, 7}, {2, 3, 4, 5}};
    problem p = problem_make(t->group, (shape){1, 1, 1, 1, {.length = 8, .causal = true}});
    int32_t first[4], end[4];

    CHECK_EQ(p.tokens, 4);
    CHECK(memcmp(p.positions, want[t->rank], sizeof want[0]) == 0);
    CHECK_OK(weft_attention_intervals(p.plan, 0, 2, first, end));
    CHECK(memcmp(first, (int32_t[]){0, 0, 5, 6}, sizeof first) == 0);
    CHECK(memcmp(end, (int32_t[]){1, 2, 7, 8}, sizeof end) == 0);
    problem_free(&p);
}

/* `keys` says how many each query sees. Every token must be on one rank. */
static void check_balance(weft_attention_options options, size_t ranks, int64_t *keys)
{
    const size_t length = (size_t)options.length;
    double most = 0, total = 0;
    weft_shards shards;
    weft_mask mask;

    CHECK_OK(weft_mask_open(&mask, &options));
    CHECK_OK(weft_shards_open(&shards, WEFT_LAYOUT_BALANCED, &mask, ranks));
    for (size_t rank = 0; rank < ranks; rank++) {
        const weft_shard shard = weft_shard_of(&shards, rank, 1);
        double work = 0;

        CHECK_EQ(shard.tokens, length / ranks + (rank < length % ranks));
        for (const weft_span *run = shard.runs; run < shard.runs + shard.run_count; run++) {
            for (size_t at = run->start; at < run->start + run->count; keys[at++] = 0) {
                CHECK(keys[at] > 0);
                work += (double)keys[at];
            }
        }
        most = fmax(most, work);
        total += work;
    }
    CHECK(most <= 1.05 * total / (double)ranks);
    weft_shards_close(&shards);
    weft_mask_close(&mask);
}

static void balanced_evens_out_the_work(weft_test *t)
{
    uint64_t seed = t->parameter;

    for (size_t ranks = 2; ranks <= 64; ranks += TEST_SANITIZED ? 31 : 1) {
        const int64_t length = 2048 * (int64_t)ranks + (int64_t)(ranks % 2 * ranks / 2);
        const int64_t window = 1 + (int64_t)test_random(&seed, (uint64_t)length >> ranks % 6);
        int64_t *keys = test_alloc((size_t)length * sizeof *keys), documents[64];
        size_t count = 0;

        for (int64_t at = 0; at < length; at++)
            keys[at] = at < window ? at + 1 : window;
        check_balance((weft_attention_options){.length = length, .causal = true, .window = window},
                      ranks, keys);

        for (int64_t at = 0; at < length; count++) {
            const uint64_t left = (uint64_t)(length - at), most = left >> test_random(&seed, 5);
            documents[count] =
                (int64_t)(count == 63 ? left : 1 + test_random(&seed, weft_max(most, 1)));
            for (int64_t i = 0; i < documents[count]; i++)
                keys[at++] = i + 1;
        }
        check_balance(
            (weft_attention_options){
                .length = length, .causal = true, .documents = documents, .document_count = count},
            ranks, keys);
        free(keys);
    }
}

static void bad_options_fail_on_every_rank(weft_test *t)
{
    static const int64_t documents[] = {4, 6, 3, 7, 11}, negative[] = {-1, 11};
    static const int32_t zeros[30], past_the_end[10] = {[7] = 11}, one[10] = {1};
    const struct {
        weft_attention_options options;
        const char *message;
        bool differs;
    } cases[] = {
        {{.window = -2}, "window is -2, but must be at least 1"},
        {{.layout = 4}, "layout is 4"},
        {{.method = 5}, "method is 5"},
        {{.team_size = 3}, "only the hybrid method takes one"},
        {{.method = WEFT_METHOD_HYBRID, .team_size = 2}, "must divide the 3 ranks"},
        {{.documents = documents, .document_count = 3}, "documents of row 1 add up to 3"},
        {{.documents = documents, .document_count = 5}, "documents[4] is 11"},
        {{.documents = negative, .document_count = 2}, "documents[0] is -1"},
        {{.documents = documents}, "with 0 lengths"},
        {{.first_key = zeros}, "end_key is NULL"},
        {{.first_key = zeros, .end_key = past_the_end}, "query 7 of row 0 has first_key 0"},
        {{.documents = documents,
          .document_count = 4,
          .first_key = zeros,
          .end_key = zeros,
          .interval_rows = 3},
         "the documents have 2 rows and the intervals 3"},
        {{.causal = true}, "differ in causal", true},
        {{.window = 2}, "window: rank 0 has 0, rank 1 has 2", true},
        {{.documents = documents, .document_count = 2}, "differ in documents", true},
        {{.first_key = zeros, .end_key = one}, "differ in intervals", true},
        {{.method = WEFT_METHOD_RING}, "differ in method", true},
    };
    weft_attention_plan *plan;

    for (size_t i = 0; i < WEFT_COUNT_OF(cases); i++) {
        weft_attention_options options =
            t->rank == 1 ? cases[i].options : (weft_attention_options){0};
        const weft_status refusal = t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
        options.size = sizeof options;
        options.length = 10;
        CHECK_FAILS(weft_attention_plan_create(t->group, &options, &plan),
                    cases[i].differs ? WEFT_ERR_MISMATCH : refusal, cases[i].message);
        CHECK(!plan);
    }
}

/* Rank 1 alone makes the change. */
#define CHECK_CHANGE_FAILS(change, status, message)                          \
    do {                                                                     \
        weft_attention_args args = p.args;                                   \
        if (t->rank == 1)                                                    \
            (change);                                                        \
        CHECK_FAILS(weft_attention_forward(p.plan, &args), status, message); \
    } while (0)

static void bad_args_fail_on_every_rank(weft_test *t)
{
    static const int64_t documents[] = {40, 10, 30};
    static const float by_head[] = {1, 2, 3, 4, 1, INFINITY};
    const shape s = {2, 4, 2, 8, {.length = 40, .documents = documents, .document_count = 3}};
    problem p = problem_make(t->group, s),
            other = problem_make(t->group, (shape){2, 4, 2, 8, {.length = 40}});
    const weft_status refusal = t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;

    CHECK_CHANGE_FAILS(args.kv_heads = 3, refusal, "kv_heads is 3, but must divide the 4 heads");
    CHECK_CHANGE_FAILS(args.out = args.q, refusal, "out is the same memory as q");
    CHECK_CHANGE_FAILS(args.batch = 1, refusal, "batch is 1, but must be 2");
    CHECK_CHANGE_FAILS(args.dtype = WEFT_FLOAT64, refusal, "the type is float64");
    CHECK_CHANGE_FAILS(args.dtype = WEFT_FLOAT16, WEFT_ERR_MISMATCH, "differ in type");
    CHECK_CHANGE_FAILS(args.scale = 0.5, WEFT_ERR_MISMATCH, "rank 1 has 0.5");
    CHECK_CHANGE_FAILS(args.window = 5, WEFT_ERR_MISMATCH, "window: rank 0 has 0, rank 1 has 5");
    CHECK_CHANGE_FAILS(args.value_size = 513, refusal, "value_size is 513");
    CHECK_CHANGE_FAILS(args.value_size = 4, WEFT_ERR_MISMATCH, "value_size: rank 0 has 8");
    CHECK_CHANGE_FAILS(args.softcap = -1, refusal, "softcap is -1, but must be positive");
    CHECK_CHANGE_FAILS(args.softcap = NAN, refusal, "softcap is nan");
    CHECK_CHANGE_FAILS(args.softcap = 30, WEFT_ERR_MISMATCH,
                       "softcap: rank 0 has 0, rank 1 has 30");
    CHECK_CHANGE_FAILS(args.dropout = 1, refusal,
                       "dropout is 1, but must be at least 0 and below 1");
    CHECK_CHANGE_FAILS(args.dropout = 0.5, WEFT_ERR_MISMATCH,
                       "dropout: rank 0 has 0, rank 1 has 0.5");
    CHECK_CHANGE_FAILS(args.alibi_slopes = by_head + 2, refusal, "alibi_slopes[3] is inf");
    CHECK_CHANGE_FAILS(args.grad_sinks = p.by_head, refusal, "grad_sinks is set, but needs sinks");
    CHECK_CHANGE_FAILS(args.sinks = by_head, WEFT_ERR_MISMATCH,
                       "number of sinks: rank 0 has 0, rank 1 has 4");
    p.args.alibi_slopes = by_head;
    CHECK_CHANGE_FAILS(args.alibi_slopes = by_head + 1, WEFT_ERR_MISMATCH,
                       "differ in alibi_slopes");
    p.args.alibi_slopes = NULL;
    CHECK_FAILS((t->rank == 1 ? weft_attention_backward : weft_attention_forward)(p.plan, &p.args),
                WEFT_ERR_MISMATCH, "rank 1 called attention_backward");
    CHECK_FAILS(weft_attention_forward(t->rank == 1 ? other.plan : p.plan, &p.args),
                WEFT_ERR_MISMATCH, "differ in documents");
    problem_run(&p);
    problem_check(&p);
    problem_free(&p);
    problem_free(&other);
}

static void a_plan_may_take_anothers_layout(weft_test *t)
{
    static const int64_t documents[] = {30, 11};
    problem causal = problem_make(t->group, (shape){1, 1, 1, 2, {.length = 41, .causal = true}});
    problem full = problem_make(t->group, (shape){1, 1, 1, 2, {.length = 41}});
    weft_attention_options options = {sizeof options, 41, .documents = documents,
                                      .document_count = 2, .layout_of = causal.plan};
    problem p = problem_make(t->group, (shape){1, 1, 1, 2, options});
    weft_attention_plan *plan;

    CHECK_EQ(p.tokens, causal.tokens);
    CHECK(memcmp(p.positions, causal.positions, p.tokens * sizeof *p.positions) == 0);
    options.layout_of = t->rank == 1 ? full.plan : causal.plan;
    CHECK_FAILS(weft_attention_plan_create(t->group, &options, &plan), WEFT_ERR_MISMATCH,
                "differ in the ranks' tokens");
    options = (weft_attention_options){sizeof options, 40, .layout_of = full.plan};
    CHECK_FAILS(weft_attention_plan_create(t->group, &options, &plan), WEFT_ERR_INVALID,
                "layout_of has 41 tokens on 3 ranks, but must have 40 on 3");
    problem_free(&causal);
    problem_free(&full);
    problem_run(&p);
    problem_check(&p);
    problem_free(&p);
}

static void exchanges_are_private(weft_test *t)
{
    problem p = problem_make(t->group,
                             (shape){1, 2, 1, 8, {.length = 40, .method = (int32_t)t->parameter}});
    int32_t mine = t->rank, theirs = -1;
    weft_work *work;

    CHECK_OK(weft_recv(t->group, INT32(theirs), WEFT_ANY_RANK, 0, &work));
    problem_run(&p);
    problem_check(&p);
    CHECK_OK(weft_send(t->group, INT32(mine), 1 - t->rank, 0, NULL));
    test_complete(work);
    CHECK_EQ(theirs, 1 - t->rank);
    problem_free(&p);
}

int main(void)
{
    for (int ranks = 2; ranks <= 4; ranks++)
        RUN(only_needed_keys_travel, ranks);
    RUN(auto_follows_the_cost_model, 4);
    RUN(auto_knows_a_gpu, 4);
    RUN(head_tail_is_pytorchs, 2);
    RUN(balanced_evens_out_the_work, 1, .parameter = test_setting("WEFT_TEST_SEED", 0),
        .no_group = true);
    RUN(bad_options_fail_on_every_rank, 3);
    RUN(a_plan_may_take_anothers_layout, 3);
    RUN(bad_args_fail_on_every_rank, 3);
    RUN(exchanges_are_private, 2, .parameter = WEFT_METHOD_RING);
    RUN(exchanges_are_private, 2, .parameter = WEFT_METHOD_ULYSSES);
    return test_finish();
}
