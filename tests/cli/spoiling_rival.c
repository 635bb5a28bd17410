/* A rival for weft bench that spoils the ends of each call's source, and fails on a spoilt one. */
#include "../../cli/bench/rival.h"

static const float SPOILT = -7;

static const char *open_spoiling(int rank, int size)
{
    return rank < size ? NULL : "the rank is outside the group";
}

static const char *run_spoiling(const bench_call *call)
{
    const weft_buffer source = call->operation == BENCH_BROADCAST ? call->dst : call->src;
    float *first = source.data, *last = first + source.count - 1;

    if (call->operation == BENCH_BROADCAST && call->rank != 0)
        return NULL;
    if (*first == SPOILT || *last == SPOILT)
        return "the source is stale";
    *first = *last = SPOILT;
    return NULL;
}

static void close_spoiling(void)
{
}

const bench_rival weft_rival = {open_spoiling, run_spoiling, close_spoiling};
