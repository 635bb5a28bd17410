#include "recompute/smallest.h"

#include <stdlib.h>
#include <string.h>

/* The way to a place that holds least. */
typedef struct arrival {
    int64_t held;
    size_t from;
    bool choice;
} arrival;

/* Finds the walk that holds least among those that never need more than `room`, if there is one. */
static bool hold_least(const weft_forest *forest, int64_t room, arrival *arrivals, bool *choices)
{
    for (size_t at = 0; at <= forest->count; at++)
        arrivals[at].held = at == 0 ? 0 : WEFT_UNLIMITED_BYTES;
    for (size_t at = 0; at < forest->count; at++)
        for (int choice = 0; choice < WEFT_CHOICES; choice++) {
            const weft_move *move = &forest->places[at].moves[choice];
            const int64_t held = arrivals[at].held;
            if (held + move->working <= room && held + move->held < arrivals[move->next].held)
                arrivals[move->next] = (arrival){held + move->held, at, choice};
        }
    if (arrivals[forest->count].held > room)
        return false;
    memset(choices, 0, forest->count * sizeof *choices);
    for (size_t at = forest->count; at > 0; at = arrivals[at].from)
        choices[forest->places[arrivals[at].from].module] = arrivals[at].choice;
    return true;
}

/* Less room can only mean more held, which the other micro-batches multiply. So this tries each
 * step of that trade. Each rules out a move for good, which bounds their number. */
static void descend(const weft_forest *forest, arrival *arrivals, bool *trial, bool *choices,
                    int64_t *least_held)
{
    int64_t room = WEFT_UNLIMITED_BYTES - 1, least_peak = WEFT_UNLIMITED_BYTES;

    *least_held = WEFT_UNLIMITED_BYTES;
    while (hold_least(forest, room, arrivals, trial)) {
        const weft_cost cost = weft_forest_cost(forest, trial);
        if (cost.held < *least_held)
            *least_held = cost.held;
        if (cost.peak < least_peak) {
            least_peak = cost.peak;
            memcpy(choices, trial, forest->count * sizeof *choices);
        }
        room = least_peak - weft_forest_beside(forest, cost.held) - 1;
    }
}

weft_status weft_smallest_plan(const weft_forest *forest, bool *choices, int64_t *least_held)
{
    arrival *arrivals = weft_calloc((forest->count + 1) * sizeof *arrivals, "the smallest plan");
    bool *trial = weft_calloc(forest->count * sizeof *trial, "the smallest plan");
    const weft_status status = arrivals && trial ? WEFT_OK : WEFT_ERR_RESOURCE;

    if (status == WEFT_OK)
        descend(forest, arrivals, trial, choices, least_held);
    free(arrivals);
    free(trial);
    return status;
}
