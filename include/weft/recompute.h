/* Adaptive recompute: which modules keep their activations, and which recompute them in the
 * backward pass, so that a step fits a memory budget in the least time. */
#ifndef WEFT_RECOMPUTE_H
#define WEFT_RECOMPUTE_H

#include <weft/group.h>

#define WEFT_NO_PARENT (-1)

/* A layer, or a part of one. Bytes and seconds are for one micro-batch. Modules with the same
 * parent run in the order in which they are listed. */
typedef struct weft_recompute_module {
    int32_t parent;         /* the index of the module that it is part of, or WEFT_NO_PARENT */
    int32_t pinned;         /* nonzero: never recomputed by itself, though its parent may be */
    int64_t kept_bytes;     /* held for the backward pass if it is kept, its children's included */
    int64_t boundary_bytes; /* held instead if it is recomputed */
    int64_t working_bytes;  /* optional: the most in use while it runs, forward or backward, beyond
                             * static memory and what the modules before it hold */
    double seconds;         /* to run it again, its children included */
} weft_recompute_module;

/* Append only, without padding: fields beyond the caller's `size` read as zero.
 *
 * With H the bytes that all modules hold, a plan's peak is
 *
 *     static_bytes + (in_flight - 1) * H + max(H, before(m) + working(m) for each module m).
 *
 * before(m) is what the modules before m hold, and its ancestors beyond their children. Modules
 * inside a recomputed one do not count. */
typedef struct weft_recompute_problem {
    size_t size; /* sizeof(weft_recompute_problem) */
    const weft_recompute_module *modules;
    size_t count;
    int64_t static_bytes;
    int64_t budget_bytes;
    double in_flight; /* micro-batches whose activations are held at once; 0: one */
    /* Nonzero: a recomputed module holds its kept_bytes again while it runs, so working(m) is at
     * least that. */
    int32_t count_recomputation;
    int32_t front_limit; /* the largest Pareto front to keep; 0: chosen from `count` */
} weft_recompute_problem;

/* Append only. */
typedef struct weft_recompute_plan {
    size_t size;                /* sizeof(weft_recompute_plan), set by the caller */
    int64_t peak_bytes;         /* within the budget */
    int64_t held_bytes;         /* by the modules, for one micro-batch */
    int64_t least_budget_bytes; /* the smallest budget that any plan fits */
    double extra_seconds;       /* of the recomputed modules */
    double loss_seconds; /* no plan that fits is faster by more than this; 0: it is optimal */
} weft_recompute_plan;

/* Finds the fastest plan that fits, and writes a flag for each module to `recompute`. No flagged
 * module lies inside another.
 *
 * If no plan fits, returns WEFT_ERR_INVALID and sets only `plan->least_budget_bytes`. A negative or
 * NaN value, a cycle, or a module that keeps less than its children is WEFT_ERR_INVALID too, and
 * sets that field to -1. A failure leaves `recompute` alone. */
WEFT_API weft_status weft_recompute_solve(const weft_recompute_problem *problem, bool *recompute,
                                          weft_recompute_plan *plan);

/* Finds one plan for ranks that share layers: those along a mesh's tensor-, context- and
 * data-parallel axes. This is a blocking collective; each pipeline stage uses its own group.
 *
 * All ranks pass the same tree. Rank 0 solves for the smallest budget and the largest of every
 * other value, and all get its plan. `worst` (optional; may be `problem->modules`) gets the `count`
 * modules with those largest values. A failure on one rank fails all, and the group stays
 * usable. */
WEFT_API weft_status weft_recompute_agree(weft_group *group, const weft_recompute_problem *problem,
                                          bool *recompute, weft_recompute_plan *plan,
                                          weft_recompute_module *worst);

/* How many micro-batches `stage` (from 0) of `stages` holds at most, in a pipeline that alternates
 * forward and backward passes. With several virtual `chunks` per stage, the result may be a
 * fraction. */
WEFT_API weft_status weft_recompute_in_flight(int stage, int stages, int micro_batches, int chunks,
                                              double *in_flight);

#endif
