#include "call/diagnostics.h"

#include <inttypes.h>
#include <string.h>

/* The limits on the parts of a message. */
enum {
    /* Leaves room for the operation's name in front, and for the count of the ranks not named. */
    MAX_LIST_BYTES = WEFT_MESSAGE_BYTES - 48,
    MAX_CHAINS_BYTES = 280,
    MAX_NAMED = 8, /* late ranks, so that advice can follow */
};

weft_text weft_rank_name(const int *job_ranks, int rank)
{
    return job_ranks[rank] == rank
               ? weft_format("rank %d", rank)
               : weft_format("rank %d (rank %d of the job)", rank, job_ranks[rank]);
}

weft_text weft_name_call(const weft_call *call)
{
    return weft_format("%s #%" PRIu64, weft_shape_of(call)->name, call->sequence);
}

weft_text weft_name_transfer(const weft_transfer *transfer)
{
    const weft_p2p_op *op = &transfer->op;
    const weft_call_kind kind = transfer->batch->kind;
    const char *name = weft_call_shapes[kind].name;
    const char *what = op->kind == WEFT_SEND       ? "a send"
                       : op->peer == WEFT_ANY_RANK ? "a receive from any rank"
                                                   : "a receive";

    if (transfer->batch->channel == WEFT_CHANNEL_USER)
        return weft_format("%s with tag %d", what, op->tag);
    /* The control messages of a transfer on an accelerator do not show its direction. */
    return kind >= WEFT_CALL_SEND ? weft_format("%s", name) : weft_format("%s of %s", what, name);
}

void weft_describe_last_call(uint64_t last_call, weft_text *text)
{
    last_call &= ~(uint64_t)WEFT_FAILED_SINCE;
    if (last_call == weft_last_call(WEFT_CALL_BARRIER, 0)) /* start-up's own, across hosts */
        last_call = weft_last_call(WEFT_CALL_NONE, 0);
    weft_text_add(text, "last call: %s",
                  weft_call_shapes[(last_call & 0xff) % WEFT_CALL_KINDS].name);
    if (last_call >> 8 != 0)
        weft_text_add(text, " #%" PRIu64, last_call >> 8);
}

/* A failure that does not fit loses its middle, since its end may name the root cause. */
static void add_earlier_failure(weft_text *text, const char *failure)
{
    static const char gap[] = " ... ";

    if (failure[0] == '\0')
        return;
    weft_text_add(text, WEFT_EARLIER_FAILURE);
    const size_t room = sizeof text->chars - 1 - strlen(text->chars), length = strlen(failure);
    if (length <= room || room < sizeof gap) {
        weft_text_add(text, "%s", failure);
        return;
    }
    const size_t kept = room - strlen(gap), head = kept / 3;
    weft_text_add(text, "%.*s%s%s", (int)head, failure, gap, failure + length - (kept - head));
}

static void add_chain(weft_text *chains, const weft_chain *chain)
{
    weft_text_add(chains, chains->chars[0] == '\0' ? ". In the job, " : "; ");
    weft_chain_describe(chain, chains, chain->failure[0] ? MAX_CHAINS_BYTES / 2 : MAX_CHAINS_BYTES);
}

void weft_diagnose_self(const weft_node *node, weft_status status)
{
    const weft_node_setup *own = &node->setup;
    weft_text text = {""}, chains = {""};
    weft_chain chain;

    /* A reason that quotes another group's error may have its cause already. */
    if (strstr(weft_last_error(), WEFT_EARLIER_FAILURE))
        return;
    weft_slot_read_chain(own->slot, own->job_ranks[own->rank], atomic_load(own->last_call), &chain);
    if (status == WEFT_ERR_TIMEOUT && chain.count > 0)
        add_chain(&chains, &chain);
    else
        weft_slot_read_failure(own->slot, atomic_load(own->last_call), chain.failure);
    weft_text_add(&text, "%s%s", weft_last_error(), chains.chars);
    add_earlier_failure(&text, chain.failure);
    weft_describe("%s", text.chars);
}

weft_status weft_diagnose_loss(weft_rank_names names, int rank, const char *exit_reason,
                               const char *during)
{
    weft_text text =
        weft_format("%s %s, but %s needed it in %s", weft_rank_name(names.job_ranks, rank).chars,
                    exit_reason, weft_rank_name(names.job_ranks, names.rank).chars, during);
    weft_chain chain;

    if (names.node) {
        weft_node_trace(names.node, rank, &chain);
        add_earlier_failure(&text, chain.count == 0 ? chain.failure : "");
    }
    return weft_fail(WEFT_ERR_PEER_LOST, "%s", text.chars);
}

weft_status weft_diagnose_unreceived(weft_rank_names names, int sender, int tag)
{
    const weft_text during = weft_format("a send with tag %d", tag);
    return weft_diagnose_loss((weft_rank_names){sender, names.size, names.job_ranks}, names.rank,
                              WEFT_DESTROYED, during.chars);
}

/* Why the late ranks are late. */
typedef struct explanation {
    weft_text chains, failure;
} explanation;

/* Whether the chain adds to a late rank's `state`, which across hosts may give its end already. */
static bool adds_information(const weft_chain *chain, const weft_text *state)
{
    if (chain->count > 0 || chain->end == WEFT_END_FAILED || chain->end == WEFT_END_STOPPED)
        return true;
    const bool says_nothing =
        strcmp(state->chars, WEFT_NEVER_ARRIVED) == 0 || strstr(state->chars, "last call");
    return says_nothing && (chain->end == WEFT_END_GONE || chain->end == WEFT_END_SILENT);
}

/* Describes the chain that is the likeliest cause, and then others that end elsewhere. */
static void explain(weft_rank_names names, weft_is_late *is_late, const void *context,
                    explanation *why)
{
    struct finding {
        int rank, end, last; /* an `end` of -1: nothing to say */
    } found[WEFT_FEW_RANKS], *past = found;
    weft_chain chain;

    for (int rank = 0; rank < names.size && past < found + WEFT_FEW_RANKS; rank++) {
        weft_text state = {""};
        if (rank == names.node->setup.rank || !is_late(context, rank, &state))
            continue;
        weft_node_trace(names.node, rank, &chain);
        *past++ = (struct finding){rank, adds_information(&chain, &state) ? (int)chain.end : -1,
                                   chain.last};
    }
    while (strlen(why->chains.chars) < MAX_CHAINS_BYTES / 2) {
        struct finding best = {.end = -1};
        for (const struct finding *each = found; each < past; each++)
            best = each->end > best.end ? *each : best;
        if (best.end < 0)
            return;
        weft_node_trace(names.node, best.rank, &chain);
        add_chain(&why->chains, &chain);
        if (why->failure.chars[0] == '\0')
            weft_text_add(&why->failure, "%s", chain.failure);
        for (struct finding *each = found; each < past; each++)
            each->end = each->last == best.last ? -1 : each->end;
    }
}

/* Names at least one late rank, and more while `text` stays within `room`. */
static void list_late_ranks(weft_rank_names names, weft_is_late *is_late, const void *context,
                            weft_text *text, size_t room)
{
    int named = 0, unnamed = 0;

    for (int rank = 0; rank < names.size; rank++) {
        weft_text state = {""}, entry = {""};
        if (!is_late(context, rank, &state))
            continue;
        weft_text_add(&entry, "%s %s (%s)", named > 0 ? "," : "",
                      weft_rank_name(names.job_ranks, rank).chars, state.chars);
        if (named > 0 && (unnamed > 0 || named == MAX_NAMED ||
                          strlen(text->chars) + strlen(entry.chars) > room)) {
            unnamed++;
            continue;
        }
        weft_text_add(text, "%s", entry.chars);
        named++;
    }
    if (named == 0)
        weft_text_add(text, " a rank that arrived just too late");
    if (unnamed > 0)
        weft_text_add(text, " and %d more", unnamed);
}

weft_status weft_diagnose_wait(weft_rank_names names, weft_status status, const char *during,
                               uint64_t timeout_ms, weft_is_late *is_late, const void *context)
{
    weft_text text = weft_rank_name(names.job_ranks, names.rank);
    explanation why = {{""}, {""}};

    if (status == WEFT_ERR_INTERRUPTED)
        return weft_fail(WEFT_ERR_ABORTED, "%s was interrupted in %s", text.chars, during);
    weft_text_add(&text, " timed out in %s (its timeout is %g s), waiting for", during,
                  (double)timeout_ms / 1000);
    if (names.node)
        explain(names, is_late, context, &why);
    const size_t reserved =
        strlen(why.chains.chars) +
        (why.failure.chars[0] ? strlen(WEFT_EARLIER_FAILURE) + strlen(why.failure.chars) : 0);
    list_late_ranks(names, is_late, context, &text,
                    MAX_LIST_BYTES - weft_min(reserved, MAX_LIST_BYTES));
    weft_text_add(&text, "%s", why.chains.chars);
    add_earlier_failure(&text, why.failure.chars);
    return weft_fail(status, "%s", text.chars);
}
