/* A rival for weft bench that returns at once, so that its results are wrong. */
#include "../../cli/bench/rival.h"

static const char *open_idle(int rank, int size)
{
    return rank < size ? NULL : "the rank is outside the group";
}

static const char *run_idle(const bench_call *call)
{
    return call->operation == BENCH_SCATTER ? "it has no scatter" : NULL;
}

static void close_idle(void)
{
}

const bench_rival weft_rival = {open_idle, run_idle, close_idle};
