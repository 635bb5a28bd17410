/* HCCL's collectives, sends and receives: what each chip accepts, and the transfers of each. */
#include "kernel.h"
#include "memory.h"

#define MOST_ELEMENTS (((uint64_t)1 << 35) - 1)
#define BIT(number) (1U << (number))
#define TYPE(name) BIT(HCCL_DATA_TYPE_##name)

/* One side of a call. It has one block for each rank if `is_split`, and otherwise one for all. */
typedef struct side {
    const void *buffer;
    bool is_split;
    const uint64_t *counts, *offsets; /* if the blocks differ */
} side;

typedef struct call {
    call_kind kind;
    side sides[DIRECTIONS];
    uint64_t count;
    HcclDataType type;
    HcclReduceOp op;
    uint32_t root; /* or the peer */
    const uint64_t *matrix;
    const HcclSendRecvItem *items; /* `count` of them */
} call;

static const unsigned reductions =
    BIT(REDUCE) | BIT(ALL_REDUCE) | BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTER_V);
static const unsigned all_to_alls = BIT(ALL_TO_ALL) | BIT(ALL_TO_ALL_V) | BIT(ALL_TO_ALL_VC);
static const unsigned v_calls = BIT(ALL_GATHER_V) | BIT(REDUCE_SCATTER_V);
static const unsigned transfers = BIT(SEND) | BIT(RECEIVE) | BIT(BATCH);
static const unsigned from_root = BIT(BROADCAST) | BIT(SCATTER);

static bool is_among(const call *self, unsigned kinds)
{
    return kinds & BIT(self->kind);
}

/* ---- What a chip accepts */

static number_type number_type_of(HcclDataType type)
{
    static const number_type types[] = {
        [HCCL_DATA_TYPE_INT8] = {AS_SIGNED, 1},  [HCCL_DATA_TYPE_UINT8] = {AS_UNSIGNED, 1},
        [HCCL_DATA_TYPE_INT16] = {AS_SIGNED, 2}, [HCCL_DATA_TYPE_UINT16] = {AS_UNSIGNED, 2},
        [HCCL_DATA_TYPE_INT32] = {AS_SIGNED, 4}, [HCCL_DATA_TYPE_UINT32] = {AS_UNSIGNED, 4},
        [HCCL_DATA_TYPE_INT64] = {AS_SIGNED, 8}, [HCCL_DATA_TYPE_UINT64] = {AS_UNSIGNED, 8},
        [HCCL_DATA_TYPE_FP16] = {AS_FLOAT, 2},   [HCCL_DATA_TYPE_FP32] = {AS_FLOAT, 4},
        [HCCL_DATA_TYPE_FP64] = {AS_FLOAT, 8},   [HCCL_DATA_TYPE_BFP16] = {AS_BFLOAT, 2}};
    return type <= HCCL_DATA_TYPE_BFP16 ? types[type] : (number_type){AS_UNSIGNED, 1};
}

static unsigned movable_types(void)
{
    const unsigned twelve = 2 * TYPE(BFP16) - 1, tiny_floats = 2 * TYPE(FP8E8M0) - TYPE(HIF8);

    return chip() == CHIP_950 ? twelve | tiny_floats
           : chip() < CHIP_A2 ? twelve & ~TYPE(BFP16)
                              : twelve;
}

static unsigned reducible_types(const call *self)
{
    unsigned types = TYPE(INT8) | TYPE(INT32) | TYPE(INT64) | TYPE(FP16) | TYPE(FP32);

    if (chip() >= CHIP_A2 && self->op != HCCL_REDUCE_PROD)
        types |= TYPE(INT16) | TYPE(BFP16);
    if (self->kind != REDUCE_SCATTER_V)
        return chip() == CHIP_950 ? types | TYPE(UINT64) | TYPE(FP64) : types;
    if (chip() != CHIP_950 && self->op == HCCL_REDUCE_PROD)
        return 0;
    return chip() == CHIP_A2 ? types & ~TYPE(INT64) : types;
}

static HcclResult check_elements(uint64_t count, HcclDataType type, unsigned types)
{
    if (count > MOST_ELEMENTS)
        return fail(HCCL_E_PARA, "a count is too large");
    if (type > HCCL_DATA_TYPE_FP8E8M0 || !(types & BIT(type)))
        return fail(HCCL_E_NOT_SUPPORT, "this chip lacks the type, or this reduction of it");
    return HCCL_SUCCESS;
}

static int ranks_on_host_of(const communicator *comm, int rank)
{
    int count = 0;

    for (int other = 0; other < comm->size; other++)
        count += comm->fabric->members[other].host == comm->fabric->members[rank].host;
    return count;
}

static bool hosts_suit_v_calls(const communicator *comm)
{
    for (int rank = 0; chip() != CHIP_950 && rank < comm->size; rank++)
        if (ranks_on_host_of(comm, rank) !=
            (chip() == CHIP_A3 ? comm->size : ranks_on_host_of(comm, 0)))
            return false;
    return true;
}

static HcclResult check_kind(const call *self, const communicator *comm)
{
    if ((chip() < CHIP_A2 && is_among(self, v_calls | BIT(ALL_TO_ALL_VC))) ||
        (chip() == CHIP_310P && is_among(self, from_root | transfers | BIT(REDUCE))))
        return fail(HCCL_E_NOT_SUPPORT, "this chip lacks the call");
    if (is_among(self, v_calls) && !hosts_suit_v_calls(comm))
        return fail(HCCL_E_NOT_SUPPORT, "this chip lacks the call on such hosts");
    if (self->root >= (uint32_t)comm->size ||
        (is_among(self, BIT(SEND) | BIT(RECEIVE)) && self->root == (uint32_t)comm->rank))
        return fail(HCCL_E_PARA, "a bad root or peer");
    if (self->op > HCCL_REDUCE_MIN)
        return fail(HCCL_E_PARA, "a bad reduction");
    return check_elements(self->count, self->type,
                          is_among(self, reductions) ? reducible_types(self) : movable_types());
}

static HcclResult check_buffers(const call *self, const communicator *comm)
{
    const void *src = self->sides[OUT].buffer, *dst = self->sides[IN].buffer;

    if (!dst || (!src && (self->kind != SCATTER || self->root == (uint32_t)comm->rank)))
        return fail(HCCL_E_PTR, "a buffer is NULL");
    if (is_among(self, all_to_alls) && src == dst)
        return fail(HCCL_E_PARA, "an all-to-all cannot be in place");
    if (is_among(self, reductions) &&
        ((uintptr_t)src | (uintptr_t)dst) % number_type_of(self->type).width != 0)
        return fail(HCCL_E_PARA, "a reduction's buffer is not aligned to its element");
    return HCCL_SUCCESS;
}

/* ---- The transfers of a call */

static bool has_transfer(const call *self, int from, int to)
{
    const int root = (int)self->root;

    if (is_among(self, from_root))
        return from == root && (self->kind == SCATTER || to != root);
    return self->kind == REDUCE ? to == root : true;
}

static uint64_t count_of(const call *self, const communicator *comm, direction way, int peer)
{
    if (self->matrix)
        return self
            ->matrix[way == OUT ? comm->rank * comm->size + peer : peer * comm->size + comm->rank];
    return self->sides[way].counts ? self->sides[way].counts[peer] : self->count;
}

static void add_side(const call *self, kernel *job, direction way)
{
    const communicator *comm = job->comm;
    const side *blocks = &self->sides[way];
    const size_t width = number_type_of(self->type).width;
    uint64_t packed = 0;

    if (blocks->counts) {
        kernel_borrow(job, blocks->counts, (size_t)comm->size * sizeof(uint64_t));
        kernel_borrow(job, blocks->offsets, (size_t)comm->size * sizeof(uint64_t));
    }
    for (int peer = 0; peer < comm->size; peer++) {
        const uint64_t count = count_of(self, comm, way, peer);
        const uint64_t offset = blocks->counts ? blocks->offsets[peer] : packed;
        if (way == OUT ? has_transfer(self, comm->rank, peer)
                       : has_transfer(self, peer, comm->rank))
            kernel_add(job, way, peer, (const char *)blocks->buffer + offset * width,
                       count * width);
        packed += blocks->is_split ? count : 0;
    }
}

static void add_collective(const call *self, kernel *job)
{
    const communicator *comm = job->comm;
    const number_type type = number_type_of(self->type);
    const void *dst = self->sides[IN].buffer;
    const size_t bytes = self->count * type.width;

    if (self->matrix)
        kernel_borrow(job, self->matrix,
                      sizeof(uint64_t) * (size_t)comm->size * (size_t)comm->size);
    add_side(self, job, OUT);
    if (!is_among(self, reductions))
        add_side(self, job, IN);
    else if (self->kind == REDUCE && self->root != (uint32_t)comm->rank)
        job->scratch = (transfer){true, use_memory(&job->task, dst, bytes), bytes};
    else
        kernel_add_reduction(
            job, dst, (reduction){.count = self->count, .type = type, (reduction_op)self->op});
}

static HcclResult add_batch(const call *self, kernel *job)
{
    const HcclSendRecvItem *own[DIRECTIONS] = {0};

    if (!self->items)
        return fail(HCCL_E_PTR, "the items are NULL");
    kernel_borrow(job, self->items, self->count * sizeof *self->items);
    for (const HcclSendRecvItem *item = self->items; item < self->items + self->count; item++) {
        const direction way = item->sendRecvType == HCCL_SEND ? OUT : IN;
        if (chip() == CHIP_950 && item->count == 0)
            continue;
        if (!item->buf)
            return fail(HCCL_E_PTR, "a buffer is NULL");
        if (item->sendRecvType > HCCL_RECV || item->remoteRank >= (uint32_t)job->comm->size)
            return fail(HCCL_E_PARA, "an item has a bad kind or peer");
        TRY(check_elements(item->count, item->dataType, movable_types()));
        kernel_add(job, way, (int)item->remoteRank, item->buf,
                   item->count * number_type_of(item->dataType).width);
        if (item->remoteRank == (uint32_t)job->comm->rank)
            own[way] = item;
    }
    if (own[OUT] && own[IN]
            ? own[OUT]->count != own[IN]->count || own[OUT]->dataType != own[IN]->dataType
            : own[OUT] || own[IN])
        return fail(HCCL_E_PARA, "a send to oneself lacks its receive");
    return HCCL_SUCCESS;
}

static HcclResult add_transfers(const call *self, kernel *job)
{
    if (self->kind == BATCH)
        return add_batch(self, job);
    TRY(check_buffers(self, job->comm));
    if (is_among(self, transfers))
        kernel_add(job, self->kind == SEND ? OUT : IN, (int)self->root, self->sides[OUT].buffer,
                   self->count * number_type_of(self->type).width);
    else
        add_collective(self, job);
    return HCCL_SUCCESS;
}

/* ---- Launching */

static signature signature_of(const call *self)
{
    if (self->kind == BATCH)
        return (signature){0};
    return (signature){is_among(self, v_calls) ? 0 : self->count, self->type, self->op,
                       is_among(self, transfers) ? 0 : self->root};
}

static HcclResult prepare(const call *self, kernel *job)
{
    communicator *comm = job->comm;
    const bool is_in_place = is_among(self, BIT(REDUCE) | BIT(ALL_REDUCE)) &&
                             self->sides[OUT].buffer == self->sides[IN].buffer;

    TRY(add_transfers(self, job));
    if (!is_in_place && kernel_overlaps(job))
        misuse("a call's input and output overlap");
    if (is_among(self, transfers | all_to_alls) && is_due(&mock.failing_transfer))
        return fail(HCCL_E_INTERNAL, "a transfer was told to fail");
    *(job->task.queue->is_captured ? &comm->has_captured_calls : &comm->has_eager_calls) = true;
    if (comm->has_captured_calls && comm->has_eager_calls)
        misuse("a communicator has both captured and eager calls");
    return connect_call(comm, self->kind,
                        is_among(self, transfers) ? kernel_peers(job) : BIT(comm->size) - 1,
                        signature_of(self));
}

static HcclResult find_stream(aclrtStream stream, task_queue **queue)
{
    if (!stream)
        return fail(HCCL_E_PTR, "the stream is NULL");
    return find_open_queue(stream, queue) == ACL_SUCCESS ? HCCL_SUCCESS : HCCL_E_RUNTIME;
}

static HcclResult launch(const call *self, communicator *comm, aclrtStream stream)
{
    task_queue *queue;

    TRY(find_stream(stream, &queue));
    TRY(check_kind(self, comm));
    kernel *job = kernel_create(comm, queue,
                                self->kind == BATCH         ? BATCHES
                                : is_among(self, transfers) ? PLAIN_TRANSFERS
                                                            : COLLECTIVES);
    HcclResult result = prepare(self, job);
    if (result == HCCL_SUCCESS) /* connecting has released the lock */
        result = find_stream(stream, &queue);
    if (result != HCCL_SUCCESS) {
        task_discard(&job->task);
        return result;
    }
    job->is_launched = true;
    task_launch(&job->task);
    mock.launches++;
    mock.native_all_to_alls += self->kind == ALL_TO_ALL_VC;
    return HCCL_SUCCESS;
}

static HcclResult issue(call self, HcclComm comm, aclrtStream stream)
{
    if (self.count == 0 && !is_among(&self, v_calls | BIT(ALL_TO_ALL_V) | BIT(ALL_TO_ALL_VC)))
        return HCCL_SUCCESS;
    ENTER();
    TRY(begin_call(comm));
    const HcclResult result = launch(&self, comm, stream);
    end_call(comm);
    return result;
}

/* ---- The entry points */

HcclResult HcclBroadcast(void *data, uint64_t count, HcclDataType type, uint32_t root,
                         HcclComm comm, aclrtStream stream)
{
    return issue((call){BROADCAST, {{data}, {data}}, count, type, .root = root}, comm, stream);
}

HcclResult HcclReduce(void *src, void *dst, uint64_t count, HcclDataType type, HcclReduceOp op,
                      uint32_t root, HcclComm comm, aclrtStream stream)
{
    return issue((call){REDUCE, {{src}, {dst}}, count, type, op, root}, comm, stream);
}

HcclResult HcclAllReduce(void *src, void *dst, uint64_t count, HcclDataType type, HcclReduceOp op,
                         HcclComm comm, aclrtStream stream)
{
    return issue((call){ALL_REDUCE, {{src}, {dst}}, count, type, op}, comm, stream);
}

HcclResult HcclReduceScatter(void *src, void *dst, uint64_t count, HcclDataType type,
                             HcclReduceOp op, HcclComm comm, aclrtStream stream)
{
    return issue((call){REDUCE_SCATTER, {{src, true}, {dst}}, count, type, op}, comm, stream);
}

HcclResult HcclAllGather(void *src, void *dst, uint64_t count, HcclDataType type, HcclComm comm,
                         aclrtStream stream)
{
    return issue((call){ALL_GATHER, {{src}, {dst, true}}, count, type}, comm, stream);
}

HcclResult HcclScatter(void *src, void *dst, uint64_t count, HcclDataType type, uint32_t root,
                       HcclComm comm, aclrtStream stream)
{
    return issue((call){SCATTER, {{src, true}, {dst}}, count, type, .root = root}, comm, stream);
}

static HcclResult check_lists(side blocks)
{
    return blocks.counts && blocks.offsets ? HCCL_SUCCESS : fail(HCCL_E_PTR, "a list is NULL");
}

HcclResult HcclAllGatherV(void *src, uint64_t count, void *dst, const void *counts,
                          const void *offsets, HcclDataType type, HcclComm comm, aclrtStream stream)
{
    const side blocks = {dst, true, counts, offsets};

    TRY(check_lists(blocks));
    return issue((call){ALL_GATHER_V, {{src}, blocks}, count, type}, comm, stream);
}

HcclResult HcclReduceScatterV(void *src, const void *counts, const void *offsets, void *dst,
                              uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                              aclrtStream stream)
{
    const side blocks = {src, true, counts, offsets};

    TRY(check_lists(blocks));
    return issue((call){REDUCE_SCATTER_V, {blocks, {dst}}, count, type, op}, comm, stream);
}

static HcclResult check_sides(bool are_equal)
{
    return are_equal ? HCCL_SUCCESS : fail(HCCL_E_PARA, "the sides differ in type or count");
}

HcclResult HcclAlltoAll(const void *src, uint64_t src_count, HcclDataType src_type, const void *dst,
                        uint64_t dst_count, HcclDataType dst_type, HcclComm comm,
                        aclrtStream stream)
{
    TRY(check_sides(src_count == dst_count && src_type == dst_type));
    return issue((call){ALL_TO_ALL, {{src, true}, {dst, true}}, src_count, src_type}, comm, stream);
}

HcclResult HcclAlltoAllV(const void *src, const void *src_counts, const void *src_offsets,
                         HcclDataType src_type, const void *dst, const void *dst_counts,
                         const void *dst_offsets, HcclDataType dst_type, HcclComm comm,
                         aclrtStream stream)
{
    const side out = {src, true, src_counts, src_offsets},
               in = {dst, true, dst_counts, dst_offsets};

    TRY(check_lists(out));
    TRY(check_lists(in));
    TRY(check_sides(src_type == dst_type));
    return issue((call){ALL_TO_ALL_V, {out, in}, .type = src_type}, comm, stream);
}

#if !MOCK_IS_OLD
HcclResult HcclAlltoAllVC(const void *src, const void *matrix, HcclDataType src_type,
                          const void *dst, HcclDataType dst_type, HcclComm comm, aclrtStream stream)
{
    const call self = {
        ALL_TO_ALL_VC, {{src, true}, {dst, true}}, .type = src_type, .matrix = matrix};

    TRY(check_sides(src_type == dst_type));
    return matrix ? issue(self, comm, stream) : fail(HCCL_E_PTR, "the matrix is NULL");
}
#endif

HcclResult HcclSend(void *data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream)
{
    return issue((call){SEND, {{data}, {data}}, count, type, .root = peer}, comm, stream);
}

HcclResult HcclRecv(void *data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream)
{
    return issue((call){RECEIVE, {{data}, {data}}, count, type, .root = peer}, comm, stream);
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem *items, uint32_t count, HcclComm comm,
                             aclrtStream stream)
{
    return issue((call){BATCH, .count = count, .items = items}, comm, stream);
}
