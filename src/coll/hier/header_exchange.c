/* The exchange that opens every collective, in one pattern whatever the call: otherwise ranks that
 * disagree would pick different algorithms and never meet.
 *
 * The ranks of a host compare their headers in shared memory, and their leader writes the host's
 * record: the header, and for a small call the host's data or partial result. In step k each leader
 * sends the records that it has to the leader 2^k hosts before it (Bruck's all-gather). So after
 * ceil(log2 H) steps all have all, each record having entered each host once. A leader that learns
 * of a disagreement passes on only that, and one that learns of a refusal passes it on for all the
 * remaining steps at once, and is done. */
#include "coll/hier/collectives.h"

#include "coll/hier/inline_data.h"

#include <string.h>

enum { ALIGNMENT = 16 };

/* What a leader knows so far; the greater wins. */
typedef enum finding { AGREEMENT, DISAGREEMENT, REFUSAL } finding;

typedef struct record {
    weft_header header;
    uint32_t finding;
    uint32_t bytes;
    _Alignas(ALIGNMENT) char payload[];
} record;

static size_t most_bytes(const weft_map *map)
{
    return WEFT_CARGO_BYTES + (size_t)map->hosts * (sizeof(record) + ALIGNMENT);
}

/* A message from ranks that disagree may be as long again. */
size_t weft_records_bytes(const weft_map *map)
{
    return 2 * most_bytes(map);
}

static record *next_record(record *each)
{
    return (record *)(each->payload + weft_round_up(each->bytes, ALIGNMENT));
}

static int leader_at(const weft_net *net, int distance)
{
    return *weft_map_ranks(&net->map, (net->host + net->map.hosts + distance) % net->map.hosts);
}

static bool leads(const weft_net *net)
{
    return net->map.index_of[net->rank] == 0;
}

/* The digests of all_to_all_v differ, and must only add up to zero over all ranks. */
static bool agree(const weft_header *headers, int count)
{
    const weft_agreement agreement = weft_headers_compare(headers, count);
    return agreement == WEFT_AGREED ||
           (agreement == WEFT_TABLES_DIFFER && headers->kind == WEFT_CALL_ALL_TO_ALL_V);
}

static weft_status compare_within_host(weft_net *net, const weft_call *call, record *own)
{
    weft_header *headers = net->turn.headers;

    *own = (record){weft_header_of(call, net->rank, net->size)};
    if (net->neighbours == 1)
        return WEFT_OK;
    WEFT_TRY(weft_host_step(net, (weft_call){WEFT_CALL_ALL_GATHER, WEFT_BYTES,
                                             .src = (const char *)&own->header,
                                             .dst = (char *)headers, .count = sizeof *headers}));
    own->finding = agree(headers, net->neighbours) ? AGREEMENT : DISAGREEMENT;
    own->header = headers[0];
    for (int i = 1; call->kind == WEFT_CALL_ALL_TO_ALL_V && i < net->neighbours; i++)
        own->header.digest += headers[i].digest;
    return WEFT_OK;
}

void weft_records_refuse(weft_net *net, const char *words, int first_step)
{
    _Alignas(record) char message[sizeof(record) + WEFT_MESSAGE_BYTES];
    const size_t bytes = strnlen(words, WEFT_MESSAGE_BYTES - 1);

    memcpy(message, &(record){.finding = REFUSAL, .bytes = (uint32_t)bytes}, sizeof(record));
    memcpy(message + sizeof(record), words, bytes);
    pthread_mutex_lock(&net->lock);
    for (int step = first_step; leads(net) && net->depot.wire && 1 << step < net->map.hosts; step++)
        weft_depot_send_copy(&net->depot, leader_at(net, -(1 << step)),
                             (weft_label){.kind = WEFT_LABEL_TURN,
                                          .stream = net->turn.number,
                                          .part = (uint32_t)step},
                             message, sizeof(record) + bytes);
    weft_net_advance(net);
    pthread_mutex_unlock(&net->lock);
}

static size_t bytes_of_records(record *first, int count)
{
    record *end = first;

    while (count-- > 0)
        end = next_record(end);
    return (size_t)((char *)end - (char *)first);
}

static bool digests_cancel(const weft_net *net, record *each)
{
    uint64_t sum = 0;

    for (int host = 0; host < net->map.hosts; host++, each = next_record(each))
        sum += each->header.digest;
    return sum == 0;
}

/* Leaves the finding in the leader's own record, which the others follow, host by host from this
 * one on. After a refusal its payload is the words. */
static weft_status circulate(weft_net *net, record *own)
{
    const int hosts = net->map.hosts;

    memset(own->payload + own->bytes, 0, weft_round_up(own->bytes, ALIGNMENT) - own->bytes);
    for (int step = 0, known = 1; known < hosts; step++, known *= 2) {
        const bool agreed = own->finding == AGREEMENT;
        const int count = known < hosts - known ? known : hosts - known;
        record *news = (record *)((char *)own + bytes_of_records(own, agreed ? known : 1));
        weft_parcel parcels[] = {{.label.part = (uint32_t)step,
                                  .peer = leader_at(net, known),
                                  .data = (char *)news,
                                  .bytes = most_bytes(&net->map)},
                                 {.label.part = (uint32_t)step,
                                  .peer = leader_at(net, -known),
                                  .data = (char *)own,
                                  .bytes = agreed ? bytes_of_records(own, count) : sizeof *own,
                                  .is_expendable = true}};

        weft_turn_post(net, parcels, 1, 2);
        WEFT_TRY(weft_net_settle(net, weft_net_await(net, parcels, 2)));
        if (news->finding == REFUSAL) {
            memmove(own, news, sizeof *news + news->bytes);
            own->payload[own->bytes++] = '\0';
            weft_records_refuse(net, own->payload, step + 1);
            return WEFT_OK;
        }
        if (news->finding == DISAGREEMENT || !agree((weft_header[]){own->header, news->header}, 2))
            own->finding = DISAGREEMENT;
    }
    if (own->finding == AGREEMENT && own->header.kind == WEFT_CALL_ALL_TO_ALL_V &&
        !digests_cancel(net, own))
        own->finding = DISAGREEMENT;
    return WEFT_OK;
}

static weft_status broadcast(weft_net *net, void *data, size_t bytes)
{
    return weft_host_step(net, (weft_call){WEFT_CALL_BROADCAST, WEFT_BYTES, .src = data,
                                           .dst = data, .count = bytes});
}

static weft_status tell_neighbours(weft_net *net, record *own, bool has_cargo)
{
    struct {
        uint32_t finding, bytes;
    } summary = {own->finding, 0};

    if (leads(net) && (own->finding == REFUSAL || (own->finding == AGREEMENT && has_cargo)))
        summary.bytes =
            (uint32_t)bytes_of_records(own, own->finding == REFUSAL ? 1 : net->map.hosts);
    WEFT_TRY(broadcast(net, &summary, sizeof summary));
    own->finding = summary.finding;
    return summary.bytes > 0 ? broadcast(net, own, summary.bytes) : WEFT_OK;
}

static void unload(const weft_cargo *cargo, record *each)
{
    weft_net *net = cargo->net;

    for (int i = 0; i < net->map.hosts; i++, each = next_record(each))
        net->turn.terms[(net->host + i) % net->map.hosts] = each->payload;
    weft_cargo_unload(cargo, net->turn.terms);
}

weft_status weft_records_exchange(weft_net *net, const weft_call *call, bool *is_done)
{
    record *own = (record *)net->turn.records;
    const bool moves = weft_shape_of(call)->senders != WEFT_NOBODY && !call->on_gpu;
    weft_cargo cargo;
    size_t bytes = 0;
    const weft_status status = compare_within_host(net, call, own);

    if (status == WEFT_ERR_REFUSED) {
        weft_error refusal;
        weft_error_keep(&refusal, status);
        weft_records_refuse(net, refusal.message, 0);
        return weft_error_raise(&refusal);
    }
    WEFT_TRY(status);
    if (moves)
        weft_call_spans(call, net->rank, net->size, net->turn.sent, net->turn.received);

    const bool has_cargo = moves && own->finding == AGREEMENT && weft_cargo_plan(&cargo, net, call);
    if (has_cargo)
        WEFT_TRY(weft_cargo_load(&cargo, own->payload, &bytes));
    own->bytes = (uint32_t)bytes;
    if (leads(net))
        WEFT_TRY(circulate(net, own));
    if (net->neighbours > 1)
        WEFT_TRY(tell_neighbours(net, own, has_cargo));
    if (own->finding == REFUSAL)
        return weft_fail(WEFT_ERR_REFUSED, "%s", own->payload);
    if (own->finding == DISAGREEMENT)
        return WEFT_ERR_MISMATCH;
    if (has_cargo)
        unload(&cargo, own);
    *is_done = has_cargo || !moves;
    return WEFT_OK;
}
