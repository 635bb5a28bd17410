/* The reductions of one type. reduce.c includes this once for each, having defined:
 *
 *   NAME, ELEMENT         the suffix of the functions, and the type in memory
 *   TOTAL                 for integers: a type that holds any sum, for averages
 *   WIDE, WIDEN, NARROW   for floats: the type to compute in, and the conversions
 *   HALF                  for 16-bit floats: their weft_dtype */

#ifdef TOTAL
#define WIDE ELEMENT
#define WIDEN(x) (x)
#define NARROW(x) (x)
#define IS_NAN(x) false
#else
#define IS_NAN(x) isnan(x)
#endif
#define TYPED(function) WEFT_JOIN(function, NAME)

WEFT_INLINE WIDE TYPED(combine)(weft_op op, WIDE a, WIDE b)
{
    switch (op) {
    case WEFT_PRODUCT:
        return (WIDE)(a * b);
    case WEFT_MIN:
        return (WIDE)(b < a || IS_NAN(b) ? b : a);
    case WEFT_MAX:
        return (WIDE)(b > a || IS_NAN(b) ? b : a);
#ifdef TOTAL
    case WEFT_BIT_AND:
        return (WIDE)(a & b);
    case WEFT_BIT_OR:
        return (WIDE)(a | b);
    case WEFT_BIT_XOR:
        return (WIDE)(a ^ b);
#endif
    default:
        return (WIDE)(a + b);
    }
}

WEFT_INLINE ELEMENT TYPED(finish)(weft_op op, WIDE value, size_t input_count)
{
    return NARROW((WIDE)(op == WEFT_AVG ? value / (WIDE)input_count : value));
}

/* Needs two inputs or more. Element i is read before it is written, so `dst` may be an input. */
WEFT_INLINE void TYPED(fold)(weft_op op, ELEMENT *dst, const void *const *inputs,
                             size_t input_count, size_t count)
{
    const ELEMENT *first = inputs[0], *second = inputs[1], *last = inputs[input_count - 1];
#ifdef HALF
    const size_t done = sum_halves(HALF, op, dst, inputs, input_count, count);
#else
    const size_t done = 0;
#endif

    if (input_count == 2) {
#pragma omp simd
        for (size_t i = done; i < count; i++)
            dst[i] = TYPED(finish)(op, TYPED(combine)(op, WIDEN(first[i]), WIDEN(second[i])), 2);
        return;
    }
    for (size_t start = done; start < count; start += BLOCK) {
        const size_t length = weft_min(BLOCK, count - start);
        _Alignas(WEFT_CACHE_LINE) WIDE partial[BLOCK];

        for (size_t i = 0; i < length; i++)
            partial[i] = TYPED(combine)(op, WIDEN(first[start + i]), WIDEN(second[start + i]));
        for (size_t t = 2; t < input_count - 1; t++) {
            const ELEMENT *input = inputs[t];
            for (size_t i = 0; i < length; i++)
                partial[i] = TYPED(combine)(op, partial[i], WIDEN(input[start + i]));
        }
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            dst[start + i] = TYPED(finish)(
                op, TYPED(combine)(op, partial[i], WIDEN(last[start + i])), input_count);
    }
}

static void TYPED(average)(ELEMENT *dst, const void *const *inputs, size_t input_count,
                           size_t count)
{
#ifdef TOTAL
    for (size_t i = 0; i < count; i++) {
        TOTAL total = 0;
        size_t t = 0;
        do
            total += ((const ELEMENT *)inputs[t])[i];
        while (++t < input_count);
        dst[i] = (ELEMENT)(total / (TOTAL)t);
    }
#else
    TYPED(fold)(WEFT_AVG, dst, inputs, input_count, count);
#endif
}

static void TYPED(reduce)(weft_op op, void *dst, const void *const *inputs, size_t input_count,
                          size_t count)
{
    /* Each branch compiles to its own loops. */
    if (op == WEFT_SUM)
        TYPED(fold)(WEFT_SUM, dst, inputs, input_count, count);
    else if (op == WEFT_PRODUCT)
        TYPED(fold)(WEFT_PRODUCT, dst, inputs, input_count, count);
    else if (op == WEFT_MIN)
        TYPED(fold)(WEFT_MIN, dst, inputs, input_count, count);
    else if (op == WEFT_MAX)
        TYPED(fold)(WEFT_MAX, dst, inputs, input_count, count);
#ifdef TOTAL
    else if (op == WEFT_BIT_AND)
        TYPED(fold)(WEFT_BIT_AND, dst, inputs, input_count, count);
    else if (op == WEFT_BIT_OR)
        TYPED(fold)(WEFT_BIT_OR, dst, inputs, input_count, count);
    else if (op == WEFT_BIT_XOR)
        TYPED(fold)(WEFT_BIT_XOR, dst, inputs, input_count, count);
#endif
    else
        TYPED(average)(dst, inputs, input_count, count);
}

#undef NAME
#undef ELEMENT
#undef TOTAL
#undef HALF
#undef WIDE
#undef WIDEN
#undef NARROW
#undef IS_NAN
#undef TYPED
