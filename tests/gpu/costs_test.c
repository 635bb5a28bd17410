/* What a call costs the host in a warm group: threads, allocations and synchronisations. */
#include "gpu/fixture.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { CALLS = 20, WARM_UP = 10 };

static atomic_int own_threads, own_allocations;

/* The linker sends weft's calls here, and not the mock's. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;
__typeof__(calloc) __real_calloc, __wrap_calloc;
__typeof__(malloc) __real_malloc, __wrap_malloc;

int __wrap_pthread_create(pthread_t *restrict thread, const pthread_attr_t *restrict attributes,
                          void *(*start)(void *), void *restrict context)
{
    own_threads++;
    return __real_pthread_create(thread, attributes, start, context);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    own_allocations++;
    return __real_calloc(count, bytes);
}

void *__wrap_malloc(size_t bytes)
{
    own_allocations++;
    return __real_malloc(bytes);
}
/* NOLINTEND(bugprone-reserved-identifier) */

typedef struct costs {
    int own_threads, nccl_threads, heap_allocations, cuda_allocations, synchronizations, launches;
} costs;

static costs costs_so_far(void)
{
    const mock_controls *cuda = fixture_controls();
    return (costs){own_threads,       cuda->nccl_threads,     own_allocations,
                   cuda->allocations, cuda->synchronizations, cuda->launches};
}

typedef enum variant { TRANSFERS = 1, BLOCKING_COMMUNICATOR = 2, VARIANTS = 4 } variant;

static void call(weft_test *t, weft_buffer src, weft_buffer dst)
{
    const weft_p2p_op shift[] = {{WEFT_SEND, src, 1 - t->rank}, {WEFT_RECV, dst, 1 - t->rank}};

    CHECK_OK(t->parameter & TRANSFERS ? weft_batch_send_recv(t->group, shift, 2, NULL)
                                      : weft_all_reduce(t->group, src, dst, WEFT_SUM, NULL));
}

/* No kernel ends while the calls are made, so one that waited for the GPU in any way would hang. */
static costs make_calls(weft_test *t, fixture *gpu, weft_buffer src, weft_buffer dst, int count)
{
    fixture_controls()->kernels_hang = true;
    const costs before = costs_so_far();
    for (int i = 0; i < count; i++)
        call(t, src, dst);
    fixture_controls()->kernels_hang = false;
    CHECK_OK(weft_stream_wait(gpu->stream, 0));
    const costs after = costs_so_far();

    return (costs){after.own_threads - before.own_threads,
                   after.nccl_threads - before.nccl_threads,
                   after.heap_allocations - before.heap_allocations,
                   after.cuda_allocations - before.cuda_allocations,
                   after.synchronizations - before.synchronizations,
                   after.launches - before.launches};
}

static void a_call_starts_no_thread_and_never_waits(weft_test *t)
{
    setenv("NCCL_COMM_BLOCKING", t->parameter & BLOCKING_COMMUNICATOR ? "1" : "0", true);
    fixture gpu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&gpu, 4, 1 + t->rank), dst = fixture_filled(&gpu, 4, 0);

    call(t, src, dst);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    /* These calls grow the pool of events to the size that the measured calls need. */
    fixture_controls()->events_lag = true;
    for (int i = 0; i < CALLS + WARM_UP; i++)
        call(t, src, dst);
    fixture_controls()->events_lag = false;
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    test_barrier(t, t->size);

    const costs spent = make_calls(t, &gpu, src, dst, CALLS);
    if (t->rank == 0)
        printf("%d calls: %d threads of NCCL's, %d blocks of the heap\n", CALLS, spent.nccl_threads,
               spent.heap_allocations);
    CHECK_EQ(fixture_read(&gpu, dst), t->parameter & TRANSFERS ? 2 - t->rank : 3);
    CHECK_EQ(spent.launches, CALLS);
    CHECK_EQ(spent.own_threads, 0);
    CHECK_EQ(spent.nccl_threads, t->parameter & BLOCKING_COMMUNICATOR ? 0 : CALLS);
    CHECK_EQ(spent.cuda_allocations, 0);
    CHECK_EQ(spent.synchronizations, 0);
    /* A batch's headers may also arrive unexpected, and are then copied to the heap. */
    CHECK(spent.heap_allocations >= CALLS);
    CHECK(spent.heap_allocations <= CALLS * (t->parameter & TRANSFERS ? 11 : 8) + 2);
    fixture_close(&gpu);
}

int main(void)
{
    unsetenv("WEFT_TEST_GPUS"); /* only the mock counts */
    for (uint64_t each = 0; each < VARIANTS; each++)
        RUN_ON_MOCK(a_call_starts_no_thread_and_never_waits, 2, .parameter = each);
    return test_finish();
}
