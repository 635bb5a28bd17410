#include "ccl/hccl/reductions.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "device/acl/runtime.h"

enum { NO_OP = -1 };

static const struct reducible {
    weft_dtype dtype;
    HcclDataType type;
    bool lacks_product, needs_950;
} types[] = {
    {WEFT_BOOL, HCCL_DATA_TYPE_INT8},
    {WEFT_INT8, HCCL_DATA_TYPE_INT8},
    {WEFT_INT16, HCCL_DATA_TYPE_INT16, .lacks_product = true},
    {WEFT_INT32, HCCL_DATA_TYPE_INT32},
    {WEFT_INT64, HCCL_DATA_TYPE_INT64},
    {WEFT_UINT64, HCCL_DATA_TYPE_UINT64, .needs_950 = true},
    {WEFT_FLOAT16, HCCL_DATA_TYPE_FP16},
    {WEFT_BFLOAT16, HCCL_DATA_TYPE_BFP16, .lacks_product = true},
    {WEFT_FLOAT32, HCCL_DATA_TYPE_FP32},
    {WEFT_FLOAT64, HCCL_DATA_TYPE_FP64, .needs_950 = true},
};

/* For numbers, and for bool, where "any" is the maximum and "all" the minimum. */
static const int ops[WEFT_OP_END][2] = {
    [WEFT_SUM] = {HCCL_REDUCE_SUM, HCCL_REDUCE_MAX},
    [WEFT_PRODUCT] = {HCCL_REDUCE_PROD, HCCL_REDUCE_MIN},
    [WEFT_MIN] = {HCCL_REDUCE_MIN, HCCL_REDUCE_MIN},
    [WEFT_MAX] = {HCCL_REDUCE_MAX, HCCL_REDUCE_MAX},
    [WEFT_AVG] = {NO_OP, NO_OP},
    [WEFT_BIT_AND] = {NO_OP, HCCL_REDUCE_MIN},
    [WEFT_BIT_OR] = {NO_OP, HCCL_REDUCE_MAX},
    [WEFT_BIT_XOR] = {NO_OP, NO_OP},
};

static weft_status lacks(const char *what)
{
    return weft_fail(WEFT_ERR_INVALID, "HCCL on %s has no %s", weft_acl_chip(), what);
}

weft_status weft_hccl_find_reduction(weft_op op, weft_dtype dtype, int size,
                                     weft_hccl_reduction *found)
{
    const struct reducible *row = types, *const end = types + WEFT_COUNT_OF(types);
    const int own_op = ops[op == WEFT_AVG && size == 1 ? WEFT_SUM : op][dtype == WEFT_BOOL];

    if (own_op == NO_OP)
        return lacks(op == WEFT_AVG ? "average: add, and divide" : "bitwise reductions");
    while (row < end && row->dtype != dtype)
        row++;
    if (row == end)
        return lacks("reductions of that type: use a wider, signed one");
    if (row->needs_950 && weft_acl_family() != WEFT_ASCEND_950)
        return lacks("reductions of that type, which need an Ascend 950");
    if (own_op == HCCL_REDUCE_PROD && row->lacks_product)
        return lacks("product of that type: use a wider one");
    *found = (weft_hccl_reduction){row->type, (HcclReduceOp)own_op};
    return WEFT_OK;
}
