#include "group/fault/mismatch.h"

#include "group/fault/errors.h"
#include "support/cases.h"
#include "support/reference.h"

#include <string.h>

enum { MOST_COUNT = 4000, NO_SUCH_VALUE = 99 };

typedef enum field { OPERATION, TYPE, COUNT, ROOT, REDUCTION, TABLE, FIELDS } field;

static bool is_uneven(case_kind kind)
{
    return kind >= CASE_ALL_GATHER_V;
}

static bool reduces(case_kind kind)
{
    return kind == CASE_ALL_REDUCE || kind == CASE_REDUCE || kind == CASE_REDUCE_SCATTER ||
           kind == CASE_REDUCE_SCATTER_V;
}

static bool has_field(case_kind kind, field which)
{
    switch (which) {
    case COUNT:
        return !is_uneven(kind);
    case ROOT: /* another root would change an uneven call's table too */
        return kind == CASE_BROADCAST || kind == CASE_REDUCE || kind == CASE_GATHER ||
               kind == CASE_SCATTER;
    case REDUCTION:
        return reduces(kind);
    case TABLE:
        return kind == CASE_ALL_TO_ALL_V || kind == CASE_ALL_TO_ALL_VC;
    default:
        return true;
    }
}

static test_case draw_case(bad_call *call, field which)
{
    for (;;) {
        const test_case drawn = case_random(call->group, &call->seed, MOST_COUNT);
        if (has_field(drawn.kind, which))
            return drawn;
    }
}

/* A valid call that differs from `usual` in that field, unless the field is the table. */
static test_case draw_variant(bad_call *call, const test_case *usual, field which)
{
    for (;;) {
        const test_case other = case_random(call->group, &call->seed, MOST_COUNT);
        test_case odd = *usual;

        odd.kind = which == OPERATION ? other.kind : odd.kind;
        odd.dtype = which == OPERATION || which == TYPE ? other.dtype : odd.dtype;
        odd.op = which == OPERATION || which == REDUCTION ? other.op : odd.op;
        odd.count = which == COUNT ? other.count : odd.count;
        odd.seed += which == ROOT;
        const bool differs[FIELDS] = {odd.kind != usual->kind,   odd.dtype != usual->dtype,
                                      odd.count != usual->count, true,
                                      odd.op != usual->op,       true};
        if (differs[which] && (!reduces(odd.kind) || reference_allows(odd.dtype, odd.op)))
            return odd;
    }
}

/* What the error must say of the culprit. */
static weft_text describe(const bad_call *call, const test_case *odd, field which)
{
    const uint64_t size = (uint64_t)weft_group_size(call->group);
    const int rank = call->job_rank;

    switch (which) {
    case OPERATION:
        return weft_format("rank %d called ", rank);
    case TYPE:
        return weft_format("rank %d has %s", rank, weft_dtype_name(odd->dtype));
    case COUNT:
        return weft_format("rank %d has %zu elements", rank, odd->count);
    case ROOT:
        return weft_format("rank %d has root %d", rank, (int)(odd->seed % size));
    case REDUCTION:
        return weft_format("rank %d has %s", rank, weft_op_name(odd->op));
    default:
        return weft_format(odd->kind == CASE_ALL_TO_ALL_V ? "rank %d sends " : "rank %d has ",
                           rank);
    }
}

static weft_status run(const bad_call *call, test_case *own)
{
    const uint64_t choice = weft_hash(call->seed, (uint64_t)own->rank);
    weft_work *work = NULL;
    weft_status status = case_start(own, call->may_queue && choice % 2 == 0 ? &work : NULL);

    if (work)
        status = weft_work_wait(work, 0);
    weft_work_release(work);
    CHECK(memcmp(own->memory, own->before, own->bytes) == 0);
    case_free(own);
    return status;
}

void make_mismatched_call(bad_call call)
{
    static const char *const names[FIELDS] = {
        "operation:", "type:", "count:", "root:", "reduction:", "count"};
    const field which = test_random(&call.seed, FIELDS);
    const test_case usual = draw_case(&call, which), odd = draw_variant(&call, &usual, which);
    const bool is_culprit = weft_group_rank(call.group) == call.culprit;
    test_case own = is_culprit ? odd : usual;

    case_prepare(&own);
    if (is_culprit && which == TABLE) /* the buffers of an uneven call have a tail to spare */
        own.matrix[own.rank][(own.rank + 1) % own.size]++;
    CHECK_FAILS(run(&call, &own), WEFT_ERR_MISMATCH,
                weft_format("the ranks differ in %s", names[which]).chars);
    CHECK_CONTAINS(in_job_ranks(weft_last_error()).chars, describe(&call, &odd, which).chars);
}

void make_refused_call(bad_call call)
{
    const field which = test_random(&call.seed, 3) == 0 ? REDUCTION : TYPE;
    const bool is_culprit = weft_group_rank(call.group) == call.culprit;
    test_case own = draw_case(&call, which);

    case_prepare(&own);
    if (is_culprit && which == REDUCTION)
        own.op = (weft_op)NO_SUCH_VALUE;
    else if (is_culprit)
        own.src.dtype = own.dst.dtype = (weft_dtype)NO_SUCH_VALUE;
    CHECK_FAILS(run(&call, &own), is_culprit ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, "99");
    if (!is_culprit)
        CHECK_CONTAINS(in_job_ranks(weft_last_error()).chars,
                       weft_format("rank %d refused ", call.job_rank).chars);
}
