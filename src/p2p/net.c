#include "p2p/net.h"

#include "call/diagnostics.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A sender may be this far ahead of the receives. Then it offers even small messages, which
     * bounds the receiver's heap without refusing anything. */
    CREDIT_BYTES = 4 << 20,
    LETTER_OVERHEAD = 64,
    PIECES_AT_ONCE = 2,
};

typedef struct weft_account {
    uint32_t letters_sent, letters_taken;
    uint64_t offers_sent, offers_taken; /* an offer's number is its ticket */
    size_t owed;    /* by the peer: what it has been sent and has not yet said to have matched */
    size_t matched; /* what this rank has matched and not yet said so */
} weft_account;

typedef struct weft_letter {
    struct weft_letter *next;
    weft_fragment_header label;
    uint64_t rndv_id;
    size_t bytes;
    char payload[];
} weft_letter;

typedef struct consignment {
    weft_fragment fragment;
    struct weft_shipment *shipment;
} consignment;

typedef struct weft_shipment {
    struct weft_shipment *next, **link;
    weft_office *office;
    weft_transfer *transfer;
    char *data;            /* NULL: the pieces are dropped */
    size_t bytes, started; /* of the pieces */
    int unfinished;
    char filler; /* the piece of an empty message */
    consignment letter, pieces[PIECES_AT_ONCE];
} weft_shipment;

static void finish_batch(weft_office *office, weft_batch *batch)
{
    *batch->link = batch->next;
    if (batch->next)
        batch->next->link = batch->link;
    office->transfers -= batch->count;
    if (batch->on_done)
        office->asynchronous--;
    weft_batch_end(batch);
}

static void finish(weft_office *office, weft_transfer *transfer)
{
    transfer->finished = true;
    transfer->batch->idle_since = 0;
    if (--transfer->batch->unfinished == 0)
        finish_batch(office, transfer->batch);
}

/* ---- Shipments */

static void on_parcel_end(weft_fragment *fragment);

static void start_piece(weft_shipment *self, consignment *piece)
{
    const weft_p2p_op *op = &self->transfer->op;
    const weft_span span =
        weft_span_window((weft_span){0, self->bytes}, self->started, WEFT_FRAGMENT_BYTES);

    if (span.count == 0)
        return;
    *piece = (consignment){{.label = {.kind = WEFT_LABEL_PIECE,
                                      .stream = self->transfer->rndv_id,
                                      .part = (uint32_t)(span.start / WEFT_FRAGMENT_BYTES)},
                            .peer = op->peer,
                            .data = self->data ? self->data + span.start : NULL,
                            .bytes = span.count,
                            .call_kind = self->transfer->batch->kind,
                            .on_end = on_parcel_end},
                           self};
    self->started += span.count;
    self->unfinished++;
    (op->kind == WEFT_SEND ? weft_depot_send : weft_depot_receive)(self->office->depot,
                                                                   &piece->fragment);
}

/* After a failure the transfer stays unfinished, until its peer's loss breaks the group. */
static void on_parcel_end(weft_fragment *fragment)
{
    weft_shipment *self = ((consignment *)fragment)->shipment;

    if (fragment->state == WEFT_FAILED)
        return;
    self->transfer->batch->idle_since = 0;
    if (fragment != &self->letter.fragment)
        start_piece(self, (consignment *)fragment);
    if (--self->unfinished > 0)
        return;
    *self->link = self->next;
    if (self->next)
        self->next->link = self->link;
    finish(self->office, self->transfer);
    free(self);
}

static weft_shipment *make_shipment(weft_office *office, weft_transfer *transfer)
{
    weft_shipment *self = weft_calloc(sizeof *self, "a transfer");

    if (!self) {
        weft_depot_fail(office->depot, WEFT_ERR_RESOURCE);
        return NULL;
    }
    self->office = office;
    self->transfer = transfer;
    self->next = office->shipments;
    self->link = &office->shipments;
    if (self->next)
        self->next->link = &self->next;
    return office->shipments = self;
}

static void start_pieces(weft_shipment *self, char *data, size_t bytes)
{
    self->data = bytes > 0 ? data : &self->filler;
    self->bytes = weft_max(bytes, 1);
    for (size_t i = 0; i < PIECES_AT_ONCE; i++)
        start_piece(self, &self->pieces[i]);
}

/* ---- Sending */

static void start_send(weft_office *office, weft_transfer *send)
{
    const weft_p2p_op *op = &send->op;
    const char *refusal = send->batch->refusal;
    const size_t bytes = weft_transfer_bytes(send);
    weft_account *account = &office->accounts[op->peer];
    weft_shipment *self = make_shipment(office, send);

    if (!self)
        return;
    weft_fragment *letter = &self->letter.fragment;
    *letter = (weft_fragment){.label = {.kind = WEFT_LABEL_OFFER,
                                        .channel = (uint8_t)send->batch->channel,
                                        .dtype = op->buffer.dtype,
                                        .tag = op->tag,
                                        .part = account->letters_sent++,
                                        .count = op->buffer.count},
                              .peer = op->peer,
                              .on_end = on_parcel_end};
    if (refusal) {
        letter->label.kind = WEFT_LABEL_REFUSAL;
        letter->data = (char *)refusal;
        letter->bytes = strnlen(refusal, WEFT_MESSAGE_BYTES - 1);
    } else if (bytes <= WEFT_TRANSPORT_EAGER_BYTES &&
               account->owed + LETTER_OVERHEAD + bytes <= CREDIT_BYTES) {
        letter->label.kind = WEFT_LABEL_MESSAGE;
        letter->data = op->buffer.data;
        letter->bytes = bytes;
        account->owed += LETTER_OVERHEAD + bytes;
    } else {
        send->rndv_id = ++account->offers_sent;
    }
    self->letter.shipment = self;
    self->unfinished = 1;
    weft_depot_send(office->depot, letter);
    if (letter->label.kind == WEFT_LABEL_OFFER)
        start_pieces(self, op->buffer.data, bytes);
}

/* ---- Receiving */

static bool matches(const weft_transfer *receive, const weft_fragment_header *label)
{
    return weft_receive_matches(receive, label->sender, label->channel, label->tag);
}

static void give_credit(weft_office *office, int sender, size_t bytes)
{
    weft_account *account = &office->accounts[sender];

    account->matched += LETTER_OVERHEAD + bytes;
    if (account->matched < CREDIT_BYTES / 4)
        return;
    weft_depot_send_copy(
        office->depot, sender,
        (weft_fragment_header){.kind = WEFT_LABEL_CREDIT, .count = account->matched}, NULL, 0);
    account->matched = 0;
}

static void meet(weft_office *office, weft_transfer *receive, const weft_fragment_header *label,
                 uint64_t rndv_id, const char *payload, size_t bytes)
{
    receive->op.peer = label->sender;
    if (label->kind == WEFT_LABEL_REFUSAL) {
        weft_batch_fail(receive->batch,
                        weft_fail(WEFT_ERR_REFUSED, "%s refused %.*s",
                                  weft_rank_name(office->depot->job_ranks, label->sender).chars,
                                  (int)bytes, payload));
        finish(office, receive);
        return;
    }
    char *data = weft_receive_fits(receive, label->count, label->dtype, office->depot->job_ranks)
                     ? receive->op.buffer.data
                     : NULL;
    if (label->kind == WEFT_LABEL_MESSAGE) {
        if (data && bytes > 0)
            memcpy(data, payload, weft_min(bytes, weft_transfer_bytes(receive)));
        give_credit(office, label->sender, bytes);
        finish(office, receive);
        return;
    }
    weft_shipment *shipment = make_shipment(office, receive);
    receive->rndv_id = rndv_id;
    if (shipment)
        start_pieces(shipment, data, label->count * weft_dtype_size(label->dtype));
}

static void start_receive(weft_office *office, weft_transfer *receive)
{
    weft_letter **link = &office->early;

    while (*link && !matches(receive, &(*link)->label))
        link = &(*link)->next;
    weft_letter *letter = *link;
    if (!letter) {
        receive->next = NULL;
        *office->posted_end = receive;
        office->posted_end = &receive->next;
        return;
    }
    if (!(*link = letter->next))
        office->early_end = link;
    meet(office, receive, &letter->label, letter->rndv_id, letter->payload, letter->bytes);
    free(letter);
}

static void shelve(weft_office *office, const weft_fragment_header *label, uint64_t rndv_id,
                   const char *payload, size_t bytes)
{
    weft_letter *letter =
        weft_calloc(sizeof *letter + bytes, "a message that came before its receive");

    if (!letter) {
        weft_depot_fail(office->depot, WEFT_ERR_RESOURCE);
        return;
    }
    *letter = (weft_letter){NULL, *label, rndv_id, bytes};
    if (bytes > 0)
        memcpy(letter->payload, payload, bytes);
    *office->early_end = letter;
    office->early_end = &letter->next;
}

void weft_office_take(weft_office *office, const weft_fragment_header *label, const char *payload,
                      size_t bytes)
{
    weft_account *account = &office->accounts[label->sender];
    weft_transfer **link = &office->posted;

    if (label->kind == WEFT_LABEL_CREDIT) {
        account->owed -= label->count;
        return;
    }
    /* One rail keeps them in order, but UCX does not promise it, and a swap would be silent. */
    if (label->part != account->letters_taken++) {
        weft_depot_fail(
            office->depot,
            weft_fail(WEFT_ERR_SYSTEM, "got rank %d's messages out of order", label->sender));
        return;
    }
    const uint64_t rndv_id = label->kind == WEFT_LABEL_OFFER ? ++account->offers_taken : 0;
    while (*link && !matches(*link, label))
        link = &(*link)->next;
    weft_transfer *receive = *link;
    if (!receive) {
        shelve(office, label, rndv_id, payload, bytes);
        return;
    }
    if (!(*link = receive->next))
        office->posted_end = link;
    meet(office, receive, label, rndv_id, payload, bytes);
}

/* ---- Both */

void weft_office_post(weft_office *office, weft_batch *batch, weft_status status)
{
    if (status == WEFT_OK)
        status = weft_batch_check_room(batch, office->transfers);
    if (status != WEFT_OK) {
        weft_error_keep(&batch->error, status);
        weft_batch_end(batch);
        return;
    }
    weft_batch_enlist(batch, &office->batches);
    office->transfers += batch->count;
    if (batch->on_done)
        office->asynchronous++;
    for (weft_transfer *each = batch->transfers; each < batch->transfers + batch->count; each++)
        (each->op.kind == WEFT_SEND ? start_send : start_receive)(office, each);
    if (--batch->unfinished == 0)
        finish_batch(office, batch);
}

void weft_office_cancel(weft_office *office, weft_transfer *receive, weft_status status)
{
    weft_transfer **link = &office->posted;

    while (*link != receive)
        link = &(*link)->next;
    if (!(*link = receive->next))
        office->posted_end = link;
    weft_batch_fail(receive->batch, status);
    finish(office, receive);
}

const weft_fragment_header *weft_office_find_offer(const weft_office *office)
{
    const weft_letter *letter = office->early;

    while (letter && letter->label.kind != WEFT_LABEL_OFFER)
        letter = letter->next;
    return letter ? &letter->label : NULL;
}

void weft_office_fail_all(weft_office *office, weft_status status)
{
    weft_error cause;

    weft_error_keep(&cause, status);
    for (weft_shipment *next; office->shipments; office->shipments = next) {
        next = office->shipments->next;
        free(office->shipments);
    }
    office->posted = NULL;
    office->posted_end = &office->posted;
    while (office->batches) {
        office->batches->error = cause;
        finish_batch(office, office->batches);
    }
}

weft_status weft_office_open(weft_office *office, weft_depot *depot)
{
    office->depot = depot;
    office->posted_end = &office->posted;
    office->early_end = &office->early;
    office->accounts =
        weft_calloc((size_t)depot->topology->size * sizeof *office->accounts, "a group's links");
    return office->accounts ? WEFT_OK : WEFT_ERR_RESOURCE;
}

void weft_office_close(weft_office *office)
{
    for (weft_letter *next; office->early; office->early = next) {
        next = office->early->next;
        free(office->early);
    }
    free(office->accounts);
}
