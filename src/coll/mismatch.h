/* The search for the values in which ranks disagree. Only a failed call pays for it. */
#ifndef WEFT_COLL_MISMATCH_H
#define WEFT_COLL_MISMATCH_H

#include "monitor/monitor.h"

/* The internal status, on all ranks, of a call whose headers differ. The search must follow. */
#define WEFT_DISAGREED ((weft_status)65)

typedef struct weft_mismatch_search {
    weft_monitor *monitor;
    /* Runs an all-gather or a broadcast as a step of the failed call. */
    weft_status (*run)(void *context, const weft_call *step);
    void *context;
} weft_mismatch_search;

/* Collective. It fails with WEFT_ERR_MISMATCH and the ranks and values, or with WEFT_UNPAIRED. */
weft_status weft_mismatch_explain(const weft_mismatch_search *search, const weft_call *call);

#endif
