/* The solver, for callers that name the operation themselves. */
#ifndef WEFT_RECOMPUTE_SOLVE_H
#define WEFT_RECOMPUTE_SOLVE_H

#include "recompute/forest.h"

/* Checks all arguments . Call weft_forest_free whatever this returns. */
weft_status weft_solve_prepare(const weft_recompute_problem *problem, const bool *recompute,
                               const weft_recompute_plan *plan, weft_forest *forest);

/* If nothing fits, this succeeds and sets only `plan->least_budget_bytes`. */
weft_status weft_solve(const weft_forest *forest, bool *recompute, weft_recompute_plan *plan);

/* Fails if that happened. */
weft_status weft_solve_verdict(const weft_recompute_plan *plan, int64_t budget);

#endif
