/* A rank's tokens, cut wherever a state begins, ends or passes to another rank. */
#ifndef WEFT_RECURRENCE_PIECES_H
#define WEFT_RECURRENCE_PIECES_H

#include "attention/layout.h"

/* Consecutive tokens of one document, without padding. */
typedef struct weft_piece {
    weft_span tokens;               /* among the rank's */
    size_t run;                     /* likewise */
    bool takes_state, passes_state; /* from the run before, and to the run after */
} weft_piece;

typedef struct weft_pieces {
    size_t rows;
    weft_piece *all; /* by row and position */
    size_t *first;   /* by row, then the end */
    size_t longest;
} weft_pieces;

/* Fails unless a recurrence can follow the mask. Close the pieces even then. */
weft_status weft_pieces_open(weft_pieces *pieces, const weft_mask *mask, weft_shard shard);
void weft_pieces_close(weft_pieces *pieces);

/* The indices of a batch row's pieces. */
static inline weft_span weft_pieces_of(const weft_pieces *pieces, size_t batch_row)
{
    const size_t *first = pieces->first + batch_row % pieces->rows;
    return (weft_span){first[0], first[1] - first[0]};
}

#endif
