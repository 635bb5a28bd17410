/* The pattern of messages is the same for every call. Otherwise ranks that disagree would choose
 * different algorithms, and wait for each other for ever.
 *
 * The ranks of a host compare their headers in shared memory. Their leader then writes the host's
 * record: the header and, for a small call, the host's data or partial result. In step k each
 * leader sends the records that it has to the leader 2^k hosts before it (Bruck's all-gather).
 * After ceil(log2 H) steps every leader has all records, and each has entered each host once. A
 * leader that learns of a mismatch forwards only that. A leader that learns of a refusal forwards
 * it for all remaining steps at once, and returns. */
#include "coll/hier/algorithms.h"

#include "coll/hier/inline_data.h"
#include "coll/hier/step.h"

#include <string.h>

enum { ALIGNMENT = 16 };

/* What a leader knows so far. A later value overrides an earlier one. */
typedef enum check_result { AGREED, MISMATCHED, REFUSED } check_result;

typedef struct record {
    weft_header header;
    uint32_t check_result;
    uint32_t bytes;
    _Alignas(ALIGNMENT) char payload[];
} record;

_Static_assert(WEFT_MAX_RANKS / 2 * sizeof(record) <= WEFT_TRANSPORT_EAGER_BYTES, "headers fit");

/* A step carries the records of up to half the hosts, and must be eager: a leader that disagrees
 * posts no receive. So thousands of hosts leave less room for data. */
static size_t most_inline_bytes(const weft_topology *topology)
{
    const size_t headers = (size_t)topology->hosts / 2 * (sizeof(record) + ALIGNMENT);
    return weft_min(WEFT_MAX_INLINE_TOTAL_BYTES,
                    WEFT_TRANSPORT_EAGER_BYTES - weft_min(headers, WEFT_TRANSPORT_EAGER_BYTES));
}

static size_t max_bytes(const weft_topology *topology)
{
    return WEFT_MAX_INLINE_TOTAL_BYTES + (size_t)topology->hosts * (sizeof(record) + ALIGNMENT);
}

/* A message from ranks that disagree may need the same room again. */
size_t weft_header_exchange_bytes(const weft_topology *topology)
{
    return 2 * max_bytes(topology);
}

static record *next_record(record *each)
{
    return (record *)(each->payload + weft_round_up(each->bytes, ALIGNMENT));
}

static int leader_at(const weft_hier_group *hier, int distance)
{
    return *weft_topology_ranks(&hier->topology, (hier->host + hier->topology.hosts + distance) %
                                                     hier->topology.hosts);
}

static bool is_leader(const weft_hier_group *hier)
{
    return hier->topology.local_rank[hier->rank] == 0;
}

/* The digests of all_to_all_v differ, and must only add up to zero over all ranks. */
static bool agree(const weft_header *headers, int count)
{
    const weft_agreement agreement = weft_headers_compare(headers, count);
    return agreement == WEFT_AGREED ||
           (agreement == WEFT_TABLES_DIFFER && headers->kind == WEFT_CALL_ALL_TO_ALL_V);
}

static weft_status compare_within_host(weft_hier_group *hier, const weft_call *call, record *own)
{
    weft_header *headers = hier->headers;

    *own = (record){weft_header_of(call, hier->rank, hier->size)};
    if (hier->local_size == 1)
        return WEFT_OK;
    WEFT_TRY(weft_local_step(hier, (weft_call){WEFT_CALL_ALL_GATHER, WEFT_BYTES,
                                               .src = (const char *)&own->header,
                                               .dst = (char *)headers, .count = sizeof *headers}));
    own->check_result = agree(headers, hier->local_size) ? AGREED : MISMATCHED;
    own->header = headers[0];
    for (int i = 1; call->kind == WEFT_CALL_ALL_TO_ALL_V && i < hier->local_size; i++)
        own->header.digest += headers[i].digest;
    return WEFT_OK;
}

static void begin_exchange(weft_hier_group *hier)
{
    pthread_mutex_lock(&hier->p2p->lock);
    weft_fragments_next_collective(&hier->p2p->net.fragments);
    pthread_mutex_unlock(&hier->p2p->lock);
}

/* Sends a refusal in place of the records of all steps from `first_step` on. */
static void send_refusal(weft_hier_group *hier, const char *text, int first_step)
{
    _Alignas(record) char message[sizeof(record) + WEFT_MESSAGE_BYTES];
    const size_t bytes = strnlen(text, WEFT_MESSAGE_BYTES - 1);
    weft_fragments *fragments = &hier->p2p->net.fragments;

    memcpy(message, &(record){.check_result = REFUSED, .bytes = (uint32_t)bytes}, sizeof(record));
    memcpy(message + sizeof(record), text, bytes);
    pthread_mutex_lock(&hier->p2p->lock);
    for (int step = first_step; is_leader(hier) && 1 << step < hier->topology.hosts; step++)
        weft_fragments_send_copy(fragments, leader_at(hier, -(1 << step)),
                                 (weft_fragment_header){.kind = WEFT_MESSAGE_COLLECTIVE,
                                                        .id = fragments->collective_id,
                                                        .part = (uint32_t)step},
                                 message, sizeof(record) + bytes);
    weft_p2p_progress(hier->p2p, true);
    pthread_mutex_unlock(&hier->p2p->lock);
}

void weft_header_exchange_refuse(weft_hier_group *hier, const char *text)
{
    begin_exchange(hier);
    send_refusal(hier, text, 0);
}

static size_t bytes_of_records(record *first, int count)
{
    record *end = first;

    while (count-- > 0)
        end = next_record(end);
    return (size_t)((char *)end - (char *)first);
}

static bool digests_cancel(const weft_hier_group *hier, record *each)
{
    uint64_t sum = 0;

    for (int host = 0; host < hier->topology.hosts; host++, each = next_record(each))
        sum += each->header.digest;
    return sum == 0;
}

/* Leaves the result in the leader's own record, after which come those of the next hosts,
 * cyclically. After a refusal, the own record's payload is its text. `large` is the call if it has
 * data that is not inline, and otherwise NULL. */
static weft_status bruck_all_gather(weft_hier_group *hier, record *own, const weft_call *large)
{
    const int hosts = hier->topology.hosts;

    memset(own->payload + own->bytes, 0, weft_round_up(own->bytes, ALIGNMENT) - own->bytes);
    for (int step = 0, known = 1; known < hosts; step++, known *= 2) {
        const bool agreed = own->check_result == AGREED;
        const int count = known < hosts - known ? known : hosts - known;
        record *received = (record *)((char *)own + bytes_of_records(own, agreed ? known : 1));
        weft_fragment fragments[] = {{.direction = WEFT_RECV,
                                      .peer = leader_at(hier, known),
                                      .data = (char *)received,
                                      .bytes = max_bytes(&hier->topology)},
                                     {.direction = WEFT_SEND,
                                      .peer = leader_at(hier, -known),
                                      .data = (char *)own,
                                      .bytes = agreed ? bytes_of_records(own, count) : sizeof *own,
                                      .may_fail = true}};
        const weft_step exchange = {(uint32_t)step, fragments, 2};

        weft_step_post(hier, &exchange);
        if (large && agreed && 2 * known >= hosts)
            WEFT_TRY(weft_hier_release_buffers(hier, weft_large_send_ahead(hier, large)));
        WEFT_TRY(weft_hier_release_buffers(hier, weft_step_wait(hier, &exchange)));
        if (received->check_result == REFUSED) {
            memmove(own, received, sizeof *received + received->bytes);
            own->payload[own->bytes++] = '\0';
            send_refusal(hier, own->payload, step + 1);
            return WEFT_OK;
        }
        if (received->check_result == MISMATCHED ||
            !agree((weft_header[]){own->header, received->header}, 2))
            own->check_result = MISMATCHED;
    }
    if (own->check_result == AGREED && own->header.kind == WEFT_CALL_ALL_TO_ALL_V &&
        !digests_cancel(hier, own))
        own->check_result = MISMATCHED;
    return WEFT_OK;
}

static weft_status broadcast(weft_hier_group *hier, void *data, size_t bytes)
{
    return weft_local_step(hier, (weft_call){WEFT_CALL_BROADCAST, WEFT_BYTES, .src = data,
                                             .dst = data, .count = bytes});
}

static weft_status broadcast_result(weft_hier_group *hier, record *own, bool is_inline)
{
    struct {
        uint32_t check_result, bytes;
    } summary = {own->check_result, 0};

    if (is_leader(hier) &&
        (own->check_result == REFUSED || (own->check_result == AGREED && is_inline)))
        summary.bytes = (uint32_t)bytes_of_records(
            own, own->check_result == REFUSED ? 1 : hier->topology.hosts);
    WEFT_TRY(broadcast(hier, &summary, sizeof summary));
    own->check_result = summary.check_result;
    return summary.bytes > 0 ? broadcast(hier, own, summary.bytes) : WEFT_OK;
}

static void unpack(const weft_inline_data *plan, record *each)
{
    weft_hier_group *hier = plan->hier;

    for (int i = 0; i < hier->topology.hosts; i++, each = next_record(each))
        hier->inputs[(hier->host + i) % hier->topology.hosts] = each->payload;
    weft_inline_unpack(plan, hier->inputs);
}

weft_status weft_header_exchange(weft_hier_group *hier, const weft_call *call, bool *is_done)
{
    record *own = (record *)hier->records;
    const bool moves = weft_shape_of(call)->senders != WEFT_NOBODY && !call->on_gpu;
    weft_inline_data plan;
    size_t bytes = 0;

    begin_exchange(hier);
    const weft_status status = compare_within_host(hier, call, own);
    if (status == WEFT_ERR_REFUSED) {
        const weft_error refusal = weft_error_capture(status);
        send_refusal(hier, refusal.message, 0);
        return weft_error_raise(&refusal);
    }
    WEFT_TRY(status);
    if (moves)
        weft_call_spans(call, hier->rank, hier->size, hier->sent, hier->received);

    const bool is_inline = moves && own->check_result == AGREED &&
                           weft_inline_plan(&plan, hier, call, most_inline_bytes(&hier->topology));
    if (is_inline)
        WEFT_TRY(weft_inline_pack(&plan, own->payload, &bytes));
    own->bytes = (uint32_t)bytes;
    if (is_leader(hier))
        WEFT_TRY(bruck_all_gather(hier, own, moves && !is_inline ? call : NULL));
    if (hier->local_size > 1)
        WEFT_TRY(broadcast_result(hier, own, is_inline));
    if (own->check_result == REFUSED)
        return weft_fail(WEFT_ERR_REFUSED, "%s", own->payload);
    if (own->check_result == MISMATCHED)
        return WEFT_DISAGREED;
    if (is_inline)
        unpack(&plan, own);
    *is_done = is_inline || !moves;
    return WEFT_OK;
}
