#include "group/group.h"
#include "group/submit.h"
#include "support/products.h"

#include <stdlib.h>

static const test_shape shapes[] = {{4, 8, 16, true}, {300, 8, 512, true}, {5, 8, 16}};

static test_products *make(weft_test *t, test_sharing sharing)
{
    if (t->parameter)
        test_use_pipeline(t->group);
    return test_products_make(t->rank, t->size, WEFT_FLOAT32, sharing, shapes,
                              WEFT_COUNT_OF(shapes));
}

/* Spoils problem 1 or the arguments, and returns what the message must say. NULL after the last. */
static const char *spoil(int way, weft_matmul_args *args, weft_matmul_problem *problems)
{
    static const int64_t too_few[] = {100, 100, 99}, negative[] = {300, -1, 1};
    weft_matmul_problem *p = &problems[1];

    switch (way) {
    case 0:
        p->k = -2;
        return "group 1: k is -2, but must be from 0 to";
    case 1:
        p->w.data = NULL;
        return "but must be aligned memory for [8, 512]";
    case 2:
        p->x.data = (char *)p->x.data + 1;
        return "group 1: x is at 0x";
    case 3:
        p->x.row_stride = INT64_MIN;
        return "which is larger than any memory";
    case 4:
        p->y.row_stride = 511;
        return "with strides 511 and 1, but its rows and columns must not run into each other";
    case 5:
        problems[2].x.data = (float *)p->y.data + 1000;
        return "y of group 1 overlaps x of group 2";
    case 6:
        problems[0].y.data = (float *)p->w.data + 7;
        return "y of group 0 overlaps w of group 1";
    case 7:
        args->dtype = WEFT_FLOAT64;
        return "the type is float64, but must be float32, bfloat16 or float16";
    case 8:
        args->bias_dtype = WEFT_FLOAT16;
        return "the bias is float16, but must be float32";
    case 9:
        args->threads = -1;
        return "threads is -1";
    case 10:
        args->problems = NULL;
        return "problems is NULL, but count is 3";
    case 11:
        p->shares = too_few;
        return "group 1: the shares add up to 299, but there are 300 rows";
    case 12:
        p->shares = negative;
        return "group 1: shares[1] is -1";
    default:
        return NULL;
    }
}

static void one_bad_rank_fails_all(weft_test *t)
{
    test_products *p = make(t, TEST_EVEN_SHARES);
    const weft_status status = t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;

    for (int way = 0;; way++) {
        test_products copy = *p;
        copy.args.problems = copy.problems;
        const char *reason = spoil(way, &copy.args, copy.problems);
        if (!reason)
            break;
        CHECK_FAILS(
            weft_matmul_reduce_scatter(t->group, t->rank == 1 ? &copy.args : &p->args, NULL),
            status, reason);
        test_products_check_untouched(p);
    }
    CHECK_FAILS(weft_matmul_all_reduce(t->group, NULL, NULL), WEFT_ERR_INVALID, "args is NULL");
    CHECK_OK(weft_matmul_reduce_scatter(t->group, &p->args, NULL));
    test_products_check(p);
    test_products_free(p);
}

static void local_calls_check_too(weft_test *t)
{
    test_products *p = make(t, TEST_ALL_ROWS);
    float w[4], packed[WEFT_PANEL_COLUMNS];

    p->problems[2].n = -1;
    CHECK_FAILS(weft_matmul(&p->args, NULL), WEFT_ERR_INVALID, "matmul: group 2: n is -1");
    test_products_check_untouched(p);
    CHECK_FAILS(weft_matmul_all_reduce(NULL, &p->args, NULL), WEFT_ERR_INVALID, "group is NULL");
    CHECK_FAILS(weft_matmul_pack(WEFT_INT8, 1, 4, (weft_matrix){w}, packed), WEFT_ERR_INVALID,
                "matmul_pack: the type is int8");
    CHECK_FAILS(weft_matmul_pack(WEFT_FLOAT32, 1, 4, (weft_matrix){w}, NULL), WEFT_ERR_INVALID,
                "packed is at");
    CHECK_FAILS(weft_matmul_pack(WEFT_FLOAT32, 1, 4, (weft_matrix){w}, w), WEFT_ERR_INVALID,
                "packed is the same memory as w");
    test_products_free(p);
}

static const char *differ(int way, weft_matmul_args *args, weft_matmul_problem *problems)
{
    static const int64_t shares[] = {4, 0, 0};

    switch (way) {
    case 0:
        problems[1].m = 3;
        return "the rows of group 1: rank 0 has 300, rank 2 has 3";
    case 1:
        problems[2].n = 15;
        return "the columns of group 2: rank 0 has 16, rank 2 has 15";
    case 2:
        problems[0].bias = NULL;
        return "the number of biases of group 0: rank 0 has 1, rank 2 has 0";
    case 3:
        args->count = 2;
        return "rank 0 has 3 groups, rank 2 has 2 groups";
    case 4:
        args->dtype = args->bias_dtype = WEFT_FLOAT16;
        return "rank 0 has float32, rank 2 has float16";
    case 5:
        problems[0].shares = shares;
        return "the shares of group 0";
    default:
        return NULL;
    }
}

static void ranks_that_disagree_are_named(weft_test *t)
{
    test_products *p = make(t, TEST_ALL_ROWS);

    for (int way = 0;; way++) {
        test_products copy = *p;
        copy.args.problems = copy.problems;
        const char *reason = differ(way, &copy.args, copy.problems);
        const weft_matmul_args *args = t->rank == 2 ? &copy.args : &p->args;
        if (!reason)
            break;
        if (!copy.problems[0].shares)
            CHECK_FAILS(weft_matmul_all_reduce(t->group, args, NULL), WEFT_ERR_MISMATCH, reason);
        CHECK_FAILS(weft_matmul_reduce_scatter(t->group, args, NULL), WEFT_ERR_MISMATCH, reason);
        CHECK_FAILS(weft_matmul_agree(t->group, args), WEFT_ERR_MISMATCH, reason);
    }
    CHECK_FAILS(t->rank == 1 ? weft_barrier(t->group, NULL)
                             : weft_matmul_all_reduce(t->group, &p->args, NULL),
                WEFT_ERR_MISMATCH, "rank 0 called matmul_all_reduce, rank 1 called barrier");
    CHECK_OK(weft_matmul_agree(t->group, &p->args));
    test_products_check_untouched(p);
    CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
    test_products_check(p);
    test_products_free(p);
}

/* A producer of zeros, whose rank dies or waits at a given offset. */
typedef struct script {
    weft_compound_op compound_op;
    weft_test *t;
    void (*at_chunk)(weft_test *t, weft_span chunk);
} script;

static void produce(void *context, weft_span chunk, float *to)
{
    const script *self = context;

    for (size_t i = 0; i < chunk.count; i++)
        to[i] = 0;
    self->at_chunk(self->t, chunk);
}

static void consume(void *context, weft_span span, const void *const *inputs, size_t input_count)
{
    (void)context;
    (void)span;
    (void)inputs;
    (void)input_count;
}

static void finish(void *context)
{
    (void)context;
}

static weft_status run_script(const weft_call *call)
{
    script *self = (script *)call->compound_op;
    return weft_group_produce(self->t->group, call,
                              &(weft_producer){1 << 20, self, produce, consume, finish});
}

static weft_status play(weft_test *t, void (*at_chunk)(weft_test *, weft_span))
{
    const script self = {{sizeof self, run_script}, t, at_chunk};
    weft_call call = {.kind = WEFT_CALL_MATMUL_ALL_REDUCE, .compound_op = &self.compound_op};

    if (t->parameter)
        test_use_pipeline(t->group);
    return weft_group_submit(t->group, &call, NULL, NULL);
}

static void die_halfway(weft_test *t, weft_span chunk)
{
    if (t->rank == 1 && chunk.start >= 1 << 19)
        test_die(t);
}

static void a_death_in_the_middle_is_named(weft_test *t)
{
    CHECK_FAILS(play(t, die_halfway), WEFT_ERR_PEER_LOST, "rank 1");
}

static void stall_halfway(weft_test *t, weft_span chunk)
{
    if (t->rank == 1 && chunk.start >= 1 << 19)
        test_await(&t->common->flags[0], t->size - 1);
}

static void a_stall_in_the_middle_times_out(weft_test *t)
{
    CHECK_OK(weft_barrier(t->group, NULL));
    CHECK_OK(weft_group_set_timeout(t->group, t->rank == 1 ? TEST_TIMEOUT_MS : 500));
    CHECK_EQ(play(t, stall_halfway), WEFT_ERR_TIMEOUT);
    t->common->flags[0]++;
}

/* Rank 1 holds back its first chunk until rank 0 has begun its second. */
static void await_a_later_chunk(weft_test *t, weft_span chunk)
{
    if (t->rank == 0)
        t->common->flags[0]++;
    else if (chunk.start == 0)
        test_await(&t->common->flags[0], 2);
}

static void a_rank_computes_while_a_chunk_travels(weft_test *t)
{
    CHECK_OK(play(t, await_a_later_chunk));
}

int main(void)
{
    RUN(local_calls_check_too, 1, .no_group = true);
    for (uint64_t pipeline = 0; pipeline < 2; pipeline++) {
        RUN(one_bad_rank_fails_all, 3, pipeline);
        RUN(ranks_that_disagree_are_named, 3, pipeline);
        RUN(a_death_in_the_middle_is_named, 2, pipeline, .processes = true);
        RUN(a_death_in_the_middle_is_named, 3, pipeline, .processes = true);
        RUN(a_stall_in_the_middle_times_out, 2, pipeline);
        RUN(a_rank_computes_while_a_chunk_travels, 2, pipeline);
    }
    return test_finish();
}
