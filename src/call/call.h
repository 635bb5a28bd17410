/* A collective whose arguments have been checked, as a back end gets it. */
#ifndef WEFT_CALL_CALL_H
#define WEFT_CALL_CALL_H

#include "base/error.h"
#include "base/numbers.h"
#include "base/recorder.h"

#include <weft/buffer.h>

#include <stdatomic.h>

typedef enum weft_call_kind {
    WEFT_CALL_NONE,
    WEFT_CALL_REFUSED,
    WEFT_CALL_BARRIER,
    WEFT_CALL_BROADCAST,
    WEFT_CALL_ALL_REDUCE,
    WEFT_CALL_REDUCE,
    WEFT_CALL_ALL_GATHER,
    WEFT_CALL_ALL_GATHER_V,
    WEFT_CALL_GATHER,
    WEFT_CALL_GATHER_V,
    WEFT_CALL_SCATTER,
    WEFT_CALL_SCATTER_V,
    WEFT_CALL_REDUCE_SCATTER,
    WEFT_CALL_REDUCE_SCATTER_V,
    WEFT_CALL_ALL_TO_ALL,
    WEFT_CALL_ALL_TO_ALL_V,
    WEFT_CALL_ALL_TO_ALL_VC,
    WEFT_CALL_SPLIT,
    WEFT_CALL_ALLOC,
    WEFT_CALL_PROBE,
    /* These are all-gathers that also compare their tables. */
    WEFT_CALL_ATTENTION_DECODE,
    WEFT_CALL_ROUTE,
    /* These only compare their tables, as the first step of a larger operation. */
    WEFT_CALL_MESH,
    WEFT_CALL_ATTENTION_PLAN,
    WEFT_CALL_ATTENTION_FORWARD,
    WEFT_CALL_ATTENTION_BACKWARD,
    WEFT_CALL_ATTENTION_CHOOSE,
    WEFT_CALL_DELTA_RULE,
    WEFT_CALL_DELTA_RULE_BACKWARD,
    WEFT_CALL_SCAN,
    WEFT_CALL_SCAN_BACKWARD,
    WEFT_CALL_RECOMPUTE,
    WEFT_CALL_MATMUL_ALL_REDUCE,
    WEFT_CALL_MATMUL_REDUCE_SCATTER,
    WEFT_CALL_MATMUL_AGREE,
    WEFT_CALL_DISPATCH,
    WEFT_CALL_COMBINE,
    WEFT_CALL_COMBINE_BACKWARD,
    /* These are not collectives, but can be a rank's last call. */
    WEFT_CALL_SEND,
    WEFT_CALL_RECV,
    WEFT_CALL_BATCH,
    WEFT_CALL_CONNECT_GPU,
    WEFT_CALL_CONNECT_PAIR,
    WEFT_CALL_KINDS
} weft_call_kind;

/* The ranks that send, or that receive. */
typedef enum weft_participants { WEFT_NOBODY, WEFT_EVERYONE, WEFT_THE_ROOT } weft_participants;

/* The data flow of a collective. The checks and the host algorithms depend only on this. */
typedef struct weft_call_shape {
    char name[WEFT_RECORD_NAME_BYTES];
    weft_participants senders, receivers;
    bool scatters; /* src has a block for each rank, instead of one for all */
    bool gathers;  /* dst has a block from each rank, instead of one */
    bool reduces;
    bool uneven; /* the blocks' sizes come from the table */
    /* Optional: the unit of `count`, if not elements. Each field then has `count` table entries. */
    const char *item;
    const char *hint; /* optional: for a mismatch, why a rank may make this call unasked */
} weft_call_shape;

extern const weft_call_shape weft_call_shapes[WEFT_CALL_KINDS];

/* What an entry of an operation's table means, for the message when ranks differ in it. */
typedef struct weft_field {
    const char *name;
    enum { WEFT_FIELD_INTEGER, WEFT_FIELD_REAL, WEFT_FIELD_DIGEST, WEFT_FIELD_DTYPE } format;
} weft_field;

typedef struct weft_call weft_call;

/* An operation that takes one sequence number, and calls the back end itself. The struct is the
 * first member of a block of `bytes`, which is copied if the call is queued. */
typedef struct weft_compound_op {
    size_t bytes;
    weft_status (*run)(const weft_call *call);
} weft_compound_op;

struct weft_call {
    weft_call_kind kind;
    weft_dtype dtype;
    weft_op op;
    int root;
    uint32_t type_name; /* of a named type, whose base is `dtype`: see weft_dtype_name_bits */
    const char *src;
    char *dst;
    size_t count; /* elements of a block, unless uneven */
    /* Optional: the address of each rank's block. Whichever of src and dst has blocks then holds
     * the lowest of these addresses. */
    const weft_buffer *blocks;
    const weft_buffer *recv_blocks; /* of an all_to_all_v of lists, whose `blocks` are src's */

    /* The same on all ranks, except for all_to_all_v, where it holds the send counts. */
    const int64_t *table;
    size_t table_count;
    const int64_t *recv_counts;          /* of all_to_all_v */
    const weft_field *fields;            /* of an operation's table */
    const weft_compound_op *compound_op; /* optional */
    /* The buffers are on an accelerator, whose library moves the data. The back end only compares
     * the headers and tables. */
    bool on_gpu;
    /* Identifies the callback that made the call, or 0. See WEFT_UNPAIRED. */
    uint64_t origin;

    size_t alloc_bytes;
    void **allocated;

    const char *refusal; /* "<operation>: <reason>" */
    uint64_t sequence;   /* from 1 */
    uint64_t timeout_ms;
    const atomic_bool *awaited; /* for a queued call: whether somebody has waited for it */
};

static inline const weft_call_shape *weft_shape_of(const weft_call *call)
{
    return &weft_call_shapes[call->kind];
}

static inline bool weft_participants_include(weft_participants participants, const weft_call *call,
                                             int rank)
{
    return participants == WEFT_EVERYONE || (participants == WEFT_THE_ROOT && rank == call->root);
}

/* Adds to `name` what entry `index` of the table means. NULL if the call has no fields. */
const weft_field *weft_call_field(const weft_call *call, size_t index, weft_text *name);

/* The elements that `from` sends to `to`, and that `rank` receives from `peer`. */
size_t weft_call_sends(const weft_call *call, int from, int to, int size);
size_t weft_call_receives(const weft_call *call, int rank, int peer, int size);

/* The byte ranges of those elements in src and in dst, by peer. */
void weft_call_spans(const weft_call *call, int rank, int size, weft_span *sent,
                     weft_span *received);

#endif
