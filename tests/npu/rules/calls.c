/* What HCCL's calls deliver, and what they accept. */
#include "npu/rules/rig.h"

#include <string.h>

#define SUM HCCL_REDUCE_SUM
#define ON(npu) (npu).comm, (npu).stream

/* Checks the start of `dst`, and then zeroes it. */
#define CHECK_OUTPUT(npu, ...) check_output(__LINE__, &(npu), (int32_t[RIG_COUNT]){__VA_ARGS__})

static void check_output(int line, const rig *npu, const int32_t *expected)
{
    CHECK_ENDS(npu->stream);
    for (int i = 0; i < RIG_COUNT; i++)
        test_check_equal(__FILE__, line, "an element", peek(npu->dst + i), expected[i]);
    CHECK_DONE(aclrtMemsetAsync(npu->dst, RIG_BYTES, 0, RIG_BYTES, npu->stream));
}

/* Element i of rank r's input is 100 r + i. */
static void collectives_deliver(weft_test *t)
{
    const rig npu = rig_connect(t);
    const int r = t->rank;

    CHECK_DONE(rig_sum(&npu, 2));
    CHECK_OUTPUT(npu, 300, 303);
    CHECK_DONE(HcclBroadcast(r == 1 ? npu.src : npu.dst, 2, INT32_TYPE, 1, ON(npu)));
    CHECK_OUTPUT(npu, r == 1 ? 0 : 100, r == 1 ? 0 : 101);
    CHECK_DONE(HcclReduceScatter(npu.src, npu.dst, 2, INT32_TYPE, HCCL_REDUCE_MAX, ON(npu)));
    CHECK_OUTPUT(npu, 200 + 2 * r, 201 + 2 * r);
    CHECK_DONE(HcclAllGather(npu.src, npu.dst, 2, INT32_TYPE, ON(npu)));
    CHECK_OUTPUT(npu, 0, 1, 100, 101, 200, 201);
    CHECK_DONE(HcclScatter(r == 2 ? npu.src : NULL, npu.dst, 1, INT32_TYPE, 2, ON(npu)));
    CHECK_OUTPUT(npu, 200 + r);
    CHECK_DONE(HcclAlltoAll(npu.src, 1, INT32_TYPE, npu.dst, 1, INT32_TYPE, ON(npu)));
    CHECK_OUTPUT(npu, r, 100 + r, 200 + r);
}

static void calls_with_lists_deliver(weft_test *t)
{
    static const uint64_t ones[] = {1, 1, 1}, counts[] = {2, 0, 1}, offsets[] = {4, 2, 1};
    static const uint64_t matrix[] = {0, 2, 1, /**/ 1, 0, 0, /**/ 1, 1, 1};
    static const int32_t columns[][3] = {{100, 200}, {0, 1, 201}, {2, 202}};
    static const int32_t sums[][2] = {{312, 315}, {0}, {303}};
    const rig npu = rig_connect(t);
    const int r = t->rank, start = (int)offsets[r];

    CHECK_DONE(HcclAlltoAllVC(npu.src, matrix, INT32_TYPE, npu.dst, INT32_TYPE, ON(npu)));
    CHECK_OUTPUT(npu, columns[r][0], columns[r][1], columns[r][2]);
    CHECK(mock.native_all_to_alls > 0);
    CHECK_DONE(HcclAlltoAllV(npu.src, ones, offsets, INT32_TYPE, npu.dst, ones, offsets, INT32_TYPE,
                             ON(npu)));
    CHECK_OUTPUT(npu, 0, 200 + start, 100 + start, 0, start);
    CHECK_DONE(HcclAllGatherV(npu.src, counts[r], npu.dst, counts, offsets, INT32_TYPE, ON(npu)));
    CHECK_OUTPUT(npu, 0, 200, 0, 0, 0, 1);
    CHECK_DONE(
        HcclReduceScatterV(npu.src, counts, offsets, npu.dst, counts[r], INT32_TYPE, SUM, ON(npu)));
    CHECK_OUTPUT(npu, sums[r][0], sums[r][1]);
}

static void a_reduce_spoils_its_output_off_the_root(weft_test *t)
{
    const rig npu = rig_connect(t);

    CHECK_EQ(HcclReduce(npu.src, NULL, 1, INT32_TYPE, SUM, 0, ON(npu)), HCCL_E_PTR);
    CHECK_DONE(HcclReduce(npu.src, npu.src, 1, INT32_TYPE, SUM, 0, ON(npu)));
    CHECK_ENDS(npu.stream);
    CHECK_EQ(peek(npu.src) == 100, t->rank == 0);
}

/* The pairs are 1 + 2, the greatest number twice, and NaN + 1. */
static void sums_of_16_bits_overflow_and_keep_nan(weft_test *t)
{
    static const uint16_t inputs[2][2][4] = {{{0x3c00, 0x7bff, 0xffff}, {0x4000, 0x7bff, 0x3c00}},
                                             {{0x3f80, 0x7f7f, 0xffff}, {0x4000, 0x7f7f, 0x3f80}}};
    const bool is_brain = t->parameter;
    const uint16_t infinity = is_brain ? 0x7f80 : 0x7c00;
    const rig npu = rig_connect(t);
    uint16_t sums[4];

    CHECK_DONE(aclrtMemcpy(npu.src, 8, inputs[is_brain][t->rank], 8, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK_DONE(HcclAllReduce(npu.src, npu.src, 3,
                             is_brain ? HCCL_DATA_TYPE_BFP16 : HCCL_DATA_TYPE_FP16, SUM, ON(npu)));
    CHECK_DONE(aclrtMemcpyAsync(sums, 8, npu.src, 8, ACL_MEMCPY_DEVICE_TO_HOST, npu.stream));
    CHECK_EQ(sums[0], is_brain ? 0x4040 : 0x4200);
    CHECK_EQ(sums[1], infinity);
    CHECK((sums[2] & 0x7fff) > infinity);
}

/* ---- What a chip accepts */

/* A letter for each type that is accepted, in the order of their numbers: int8, int16, int32, fp16,
 * fp32, int64, uint64, uint8, uint16, uint32, fp64, bf16, two others, and the 8-bit floats. */
static const struct chip {
    const char *name, *moves, *sums, *products, *v_sums, *v_products;
} chips[] = {
    {A2, "bsihflLBSIdg", "bsihflg", "bihfl", "bsihfg", ""},
    {A3, "bsihflLBSIdg", "bsihflg", "bihfl", "bsihflg", ""},
    {A950, "bsihflLBSIdg8888", "bsihflLdg", "bihflLd", "bsihflg", "bihfl"},
    {A910, "bsihflLBSId", "bihfl", "bihfl", "", ""},
};

static void check_acceptance(HcclResult result, const char *accepted, char letter)
{
    CHECK_EQ(result, strchr(accepted, letter) ? HCCL_SUCCESS : HCCL_E_NOT_SUPPORT);
}

static void types_follow_the_chip(weft_test *t)
{
    static const char letters[] = "bsihflLBSIdg??8888?";
    static const uint64_t one[] = {1}, zero[] = {0};
    const struct chip *chip = &chips[t->parameter];

    choose_chip(chip->name);
    const rig npu = rig_connect(t);
    for (HcclDataType type = 0; letters[type]; type++) {
        check_acceptance(HcclAllGather(npu.src, npu.dst, 1, type, ON(npu)), chip->moves,
                         letters[type]);
        for (HcclReduceOp op = SUM; op <= HCCL_REDUCE_MIN; op++) {
            const bool multiplies = op == HCCL_REDUCE_PROD;
            check_acceptance(HcclAllReduce(npu.src, npu.dst, 1, type, op, ON(npu)),
                             multiplies ? chip->products : chip->sums, letters[type]);
            check_acceptance(HcclReduceScatterV(npu.src, one, zero, npu.dst, 1, type, op, ON(npu)),
                             multiplies ? chip->v_products : chip->v_sums, letters[type]);
        }
    }
    CHECK_ENDS(npu.stream);
}

static void old_chips_lack_calls(weft_test *t)
{
    choose_chip(t->parameter ? A910 : A310P);
    const rig npu = rig_connect(t);

    CHECK_REFUSED(
        HcclAlltoAllVC(npu.src, (uint64_t[]){1}, INT32_TYPE, npu.dst, INT32_TYPE, ON(npu)),
        HCCL_E_NOT_SUPPORT, "lacks the call");
    CHECK_EQ(HcclBroadcast(npu.src, 1, INT32_TYPE, 0, ON(npu)),
             t->parameter ? HCCL_SUCCESS : HCCL_E_NOT_SUPPORT);
}

/* Two ranks have a host each, and of three ranks, two share one. */
static void v_calls_depend_on_the_hosts(weft_test *t)
{
    static const uint64_t ones[] = {1, 1, 1}, offsets[] = {0, 1, 2};
    const char *name = chips[t->parameter].name;
    const bool works = strcmp(name, A950) == 0 || (strcmp(name, A2) == 0 && t->size == 2);

    choose_chip(name);
    mock.host = t->rank % 2;
    const rig npu = rig_connect(t);
    CHECK_EQ(HcclAllGatherV(npu.src, 1, npu.dst, ones, offsets, INT32_TYPE, ON(npu)),
             works ? HCCL_SUCCESS : HCCL_E_NOT_SUPPORT);
}

/* ---- Arguments */

static void bad_arguments_are_refused(weft_test *t)
{
    static const uint64_t one[] = {1}, zero[] = {0};
    const rig npu = rig_connect(t);
    int32_t *const src = npu.src, *const dst = npu.dst;

    CHECK_REFUSED(HcclAllGather(src, dst, 1, INT32_TYPE, npu.comm, NULL), HCCL_E_PTR, "stream");
    CHECK_REFUSED(HcclAllGather(src, dst, 1, INT32_TYPE, NULL, npu.stream), HCCL_E_PTR, "comm");
    CHECK_REFUSED(HcclAllGather(NULL, dst, 1, INT32_TYPE, ON(npu)), HCCL_E_PTR, "buffer");
    CHECK_EQ(HcclScatter(NULL, dst, 1, INT32_TYPE, 0, ON(npu)), HCCL_E_PTR);
    CHECK_EQ(HcclAllGatherV(src, 1, dst, one, NULL, INT32_TYPE, ON(npu)), HCCL_E_PTR);
    CHECK_EQ(HcclAlltoAllVC(src, NULL, INT32_TYPE, dst, INT32_TYPE, ON(npu)), HCCL_E_PTR);
    CHECK_EQ(HcclAlltoAllVC(NULL, zero, INT32_TYPE, dst, INT32_TYPE, ON(npu)), HCCL_E_PTR);
    CHECK_EQ(HcclBatchSendRecv(NULL, 1, ON(npu)), HCCL_E_PTR);

    CHECK_REFUSED(HcclAlltoAll(src, 1, INT32_TYPE, src, 1, INT32_TYPE, ON(npu)), HCCL_E_PARA,
                  "in place");
    CHECK_EQ(HcclAlltoAllV(src, zero, zero, INT32_TYPE, src, zero, zero, INT32_TYPE, ON(npu)),
             HCCL_E_PARA);
    CHECK_EQ(HcclAlltoAllVC(src, one, INT32_TYPE, src, INT32_TYPE, ON(npu)), HCCL_E_PARA);
    CHECK_EQ(HcclAlltoAll(src, 1, INT32_TYPE, dst, 2, INT32_TYPE, ON(npu)), HCCL_E_PARA);
    CHECK_REFUSED(HcclAllReduce(src + 1, dst, 1, HCCL_DATA_TYPE_INT64, SUM, ON(npu)), HCCL_E_PARA,
                  "not aligned");
    CHECK_REFUSED(rig_sum(&npu, (uint64_t)1 << 35), HCCL_E_PARA, "too large");
    CHECK_EQ(HcclAllReduce(src, dst, 1, INT32_TYPE, HCCL_REDUCE_MIN + 1, ON(npu)), HCCL_E_PARA);
    CHECK_EQ(HcclBroadcast(src, 1, INT32_TYPE, 1, ON(npu)), HCCL_E_PARA);
    CHECK_EQ(HcclSend(src, 1, INT32_TYPE, 0, ON(npu)), HCCL_E_PARA);
    CHECK_EQ(mock.launches, 0);
}

static void empty_calls_meet_nobody(weft_test *t)
{
    const rig npu = rig_connect(t);

    mock.connect_timeout_ms = BRIEF_MS;
    if (t->rank == 1)
        return;
    CHECK_DONE(rig_sum(&npu, 0));
    CHECK_DONE(HcclAlltoAll(npu.src, 0, INT32_TYPE, npu.dst, 0, INT32_TYPE, ON(npu)));
    CHECK_DONE(HcclRecv(NULL, 0, INT32_TYPE, 1, ON(npu)));
    CHECK_EQ(mock.launches, 0);
    CHECK_EQ(HcclAlltoAllVC(npu.src, (uint64_t[4]){0}, INT32_TYPE, npu.dst, INT32_TYPE, ON(npu)),
             HCCL_E_TIMEOUT);
}

static void only_a_whole_reduction_may_be_in_place(weft_test *t)
{
    expect_misuse("input and output overlap");
    const rig npu = rig_connect(t);

    if (t->parameter == 0)
        HcclAllGather(npu.src, npu.src, 2, INT32_TYPE, ON(npu));
    else if (t->parameter == 1)
        HcclReduceScatter(npu.src, npu.src, 2, INT32_TYPE, SUM, ON(npu));
    else
        HcclAllReduce(npu.src, npu.src + 1, 2, INT32_TYPE, SUM, ON(npu));
}

static void lists_are_read_late(weft_test *t)
{
    expect_misuse("changed before its call had ended");
    const rig npu = rig_connect(t);
    uint64_t one[] = {1}, zero[] = {0};
    HcclSendRecvItem items[] = {{HCCL_SEND, npu.src, 1, INT32_TYPE},
                                {HCCL_RECV, npu.dst, 1, INT32_TYPE}};

    hold(npu.stream, &t->common->flags[0]);
    if (t->parameter == 0)
        CHECK_DONE(HcclBatchSendRecv(items, 2, ON(npu)));
    else if (t->parameter == 1)
        CHECK_DONE(HcclAlltoAllVC(npu.src, one, INT32_TYPE, npu.dst, INT32_TYPE, ON(npu)));
    else
        CHECK_DONE(
            HcclAlltoAllV(npu.src, one, zero, INT32_TYPE, npu.dst, one, zero, INT32_TYPE, ON(npu)));
    items[1].count = one[0] = 2;
    t->common->flags[0] = 1;
    CHECK_ENDS(npu.stream);
}

/* ---- Sends and receives */

static HcclResult transfer(weft_test *t, const rig *npu, bool sends)
{
    return sends ? HcclSend(npu->src + 1, 1, INT32_TYPE, 1 - t->rank, ON(*npu))
                 : HcclRecv(npu->dst, 1, INT32_TYPE, 1 - t->rank, ON(*npu));
}

/* Each rank sends first. The items are the caller's, because HCCL reads them late. */
static void exchange_in_a_batch(weft_test *t, const rig *npu, HcclSendRecvItem *items)
{
    items[0] = (HcclSendRecvItem){HCCL_SEND, npu->src + 1, 1, INT32_TYPE, 1 - t->rank};
    items[1] = (HcclSendRecvItem){HCCL_RECV, npu->dst, 1, INT32_TYPE, 1 - t->rank};
    CHECK_DONE(HcclBatchSendRecv(items, 2, ON(*npu)));
    CHECK_OUTPUT(*npu, t->rank ? 1 : 101);
}

static void exchange_in_turn(weft_test *t, const rig *npu)
{
    CHECK_DONE(transfer(t, npu, t->rank == 0));
    CHECK_DONE(transfer(t, npu, t->rank == 1));
    CHECK_OUTPUT(*npu, t->rank ? 1 : 101);
}

static void check_both_hang(weft_test *t, const rig *npu)
{
    test_barrier(t, t->size);
    CHECK_HANGS(npu->stream);
    test_barrier(t, t->size);
    CHECK_DONE(aclrtStreamAbort(npu->stream));
}

static void sends_are_not_buffered(weft_test *t)
{
    const rig npu = rig_connect(t);

    exchange_in_turn(t, &npu);
    CHECK_DONE(transfer(t, &npu, true));
    CHECK_DONE(transfer(t, &npu, false));
    check_both_hang(t, &npu);
}

typedef enum batch_mismatch { COUNT, TWO_BATCHES, PLAIN_CALLS, BATCH_MISMATCHES } batch_mismatch;

static void batches_must_match_exactly(weft_test *t)
{
    const rig npu = rig_connect(t);
    HcclSendRecvItem items[2];

    exchange_in_turn(t, &npu);
    exchange_in_a_batch(t, &npu, items);
    items[1].count += t->rank == 1 && t->parameter == COUNT;
    if (t->rank == 0 || t->parameter == COUNT)
        CHECK_DONE(HcclBatchSendRecv(items, 2, ON(npu)));
    else
        for (int i = 1; i >= 0; i--)
            CHECK_DONE(t->parameter == TWO_BATCHES ? HcclBatchSendRecv(&items[i], 1, ON(npu))
                                                   : transfer(t, &npu, i == 0));
    check_both_hang(t, &npu);
}

static void a_batch_has_one_buffer_per_peer_and_direction(weft_test *t)
{
    expect_misuse("a second buffer for one peer and direction");
    const rig npu = rig_connect(t);
    HcclSendRecvItem items[] = {{HCCL_SEND, npu.src, 1, INT32_TYPE},
                                {HCCL_SEND, npu.src + 1, 1, INT32_TYPE}};

    HcclBatchSendRecv(items, 2, ON(npu));
}

static void the_items_of_a_batch_are_checked(weft_test *t)
{
    choose_chip(t->parameter ? A950 : A2);
    const rig npu = rig_connect(t);
    HcclSendRecvItem empty = {HCCL_SEND, NULL, 0, INT32_TYPE};
    HcclSendRecvItem stranger = {HCCL_SEND, npu.src, 1, INT32_TYPE, 1};
    HcclSendRecvItem own[] = {{HCCL_SEND, npu.src + 1, 1, INT32_TYPE},
                              {HCCL_RECV, npu.dst, 1, HCCL_DATA_TYPE_FP32}};

    CHECK_EQ(HcclBatchSendRecv(&empty, 1, ON(npu)), t->parameter ? HCCL_SUCCESS : HCCL_E_PTR);
    CHECK_REFUSED(HcclBatchSendRecv(&stranger, 1, ON(npu)), HCCL_E_PARA, "bad kind or peer");
    CHECK_REFUSED(HcclBatchSendRecv(own, 1, ON(npu)), HCCL_E_PARA, "lacks its receive");
    CHECK_REFUSED(HcclBatchSendRecv(own, 2, ON(npu)), HCCL_E_PARA, "lacks its receive");
    own[1].dataType = INT32_TYPE;
    CHECK_DONE(HcclBatchSendRecv(own, 2, ON(npu)));
    CHECK_OUTPUT(npu, 1);
}

static void a_transfer_can_be_told_to_fail(weft_test *t)
{
    const rig npu = rig_connect(t);

    mock.failing_transfer = 2;
    CHECK_DONE(rig_sum(&npu, 1));
    CHECK_DONE(HcclAlltoAll(npu.src, 1, INT32_TYPE, npu.dst, 1, INT32_TYPE, ON(npu)));
    CHECK_REFUSED(transfer(t, &npu, t->rank), HCCL_E_INTERNAL, "a transfer was told to fail");
}

void run_call_rules(void)
{
    RUN(collectives_deliver, 3, .no_group = true);
    RUN(calls_with_lists_deliver, 3, .no_group = true);
    RUN_RULE(a_reduce_spoils_its_output_off_the_root, 2, 1);
    RUN_RULE(sums_of_16_bits_overflow_and_keep_nan, 2, 2);

    RUN_RULE(types_follow_the_chip, 1, WEFT_COUNT_OF(chips));
    RUN_RULE(old_chips_lack_calls, 1, 2);
    for (int ranks = 2; ranks <= 3; ranks++)
        RUN_RULE(v_calls_depend_on_the_hosts, ranks, WEFT_COUNT_OF(chips));

    RUN_RULE(bad_arguments_are_refused, 1, 1);
    RUN_RULE(empty_calls_meet_nobody, 2, 1);
    RUN_RULE(only_a_whole_reduction_may_be_in_place, 1, 3);
    RUN_RULE(lists_are_read_late, 1, 3);

    RUN_RULE(sends_are_not_buffered, 2, 1);
    RUN_RULE(batches_must_match_exactly, 2, BATCH_MISMATCHES);
    RUN_RULE(a_batch_has_one_buffer_per_peer_and_direction, 1, 1);
    RUN_RULE(the_items_of_a_batch_are_checked, 1, 2);
    RUN_RULE(a_transfer_can_be_told_to_fail, 2, 1);
}
