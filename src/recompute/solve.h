/* The solver, for callers that name the operation themselves. */
#ifndef WEFT_RECOMPUTE_SOLVE_H
#define WEFT_RECOMPUTE_SOLVE_H

#include "recompute/module_tree.h"

/* Checks all arguments. Call weft_tree_free whatever this returns. */
weft_status weft_solve_prepare(const weft_recompute_problem *problem, const bool *recompute,
                               const weft_recompute_plan *plan, weft_module_tree *tree);

/* If nothing fits, this succeeds and sets only `plan->least_budget_bytes`. */
weft_status weft_solve(const weft_module_tree *tree, bool *recompute, weft_recompute_plan *plan);

/* Fails if weft_solve found that nothing fits `budget`. */
weft_status weft_solve_check_budget(const weft_recompute_plan *plan, int64_t budget);

#endif
