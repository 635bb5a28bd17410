/* Trimming costs a page fault for each page that is used again. So it happens only near the limit,
 * in the allocating thread, before the new block is written. */
#include "heap/internal.h"

#include "base/error.h"
#include "base/numbers.h"
#include "heap/resident.h"

#include <weft/heap.h>

#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    CHECK_BYTES = 1 << 20, /* allocated between checks; writing them takes longer than a check */
    FRESH_BLOCKS = 16,     /* an operator allocates all its results before it writes any */
};

/* A large block whose pages may not all be resident yet. A free clears `data` without the lock. */
typedef struct block {
    _Atomic(const void *) data;
    size_t bytes;
} block;

static atomic_size_t limit = SIZE_MAX, unchecked;

/* Guards the rest, and changes of `limit`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block fresh[FRESH_BLOCKS];
static size_t fresh_count;
static char watched[NAME_MAX + 1];

static size_t pending_bytes(void)
{
    size_t total = 0;

    for (block *each = fresh; each < fresh + FRESH_BLOCKS; each++) {
        const void *data = each->data;
        const size_t missing = data ? weft_resident_missing(data, each->bytes) : 0;

        if (missing == 0)
            each->data = NULL;
        total += missing;
    }
    return total;
}

/* What remains after a trim is in use. The limit rises to that, or every check would trim. */
static void check(size_t pending)
{
    size_t resident;

    if (weft_resident_read(&resident) != WEFT_OK)
        return;
    if (resident + pending > limit) {
        weft_allocators_trim();
        if (weft_resident_read(&resident) != WEFT_OK)
            return;
        limit = weft_max(limit, resident + CHECK_BYTES);
    }
    weft_resident_expect(resident, pending);
}

void weft_limit_make_room(const void *data, size_t bytes)
{
    if (limit == SIZE_MAX || bytes < CHECK_BYTES)
        return;
    pthread_mutex_lock(&lock);
    check(pending_bytes() + weft_resident_missing(data, bytes));
    pthread_mutex_unlock(&lock);
}

static int watched_allocate(void **data, size_t alignment, size_t bytes)
{
    const int error = posix_memalign(data, alignment, bytes);

    if (error != 0)
        return error;
    weft_tally_add(*data, bytes);
    if (atomic_fetch_add(&unchecked, bytes) + bytes < CHECK_BYTES)
        return 0;
    unchecked = 0;
    pthread_mutex_lock(&lock);
    if (bytes >= CHECK_BYTES) {
        block *oldest = &fresh[fresh_count++ % FRESH_BLOCKS];
        oldest->bytes = bytes;
        oldest->data = *data;
    }
    check(pending_bytes());
    pthread_mutex_unlock(&lock);
    return 0;
}

static void watched_free(void *data)
{
    size_t resident;

    weft_tally_remove(data);
    if (data && malloc_usable_size(data) >= CHECK_BYTES) {
        for (block *each = fresh; each < fresh + FRESH_BLOCKS; each++)
            atomic_compare_exchange_strong(&each->data, &(const void *){data}, NULL);
        if (weft_resident_is_metered()) /* a peak ends with a free */
            weft_resident_read(&resident);
    }
    free(data);
}

/* The real and the watched functions share one allocator, so blocks may outlive a switch. */
static weft_status redirect(const char *library, __typeof__(posix_memalign) *allocate,
                            __typeof__(free) *release)
{
    if (!*library)
        return WEFT_OK;
    WEFT_TRY(weft_imports_redirect(library, "free", (weft_any_function *)release));
    return weft_imports_redirect(library, "posix_memalign", (weft_any_function *)allocate);
}

static weft_status watch(const char *library)
{
    if (strcmp(library, watched) == 0)
        return WEFT_OK;
    WEFT_TRY(redirect(watched, posix_memalign, free));
    for (block *each = fresh; each < fresh + FRESH_BLOCKS; each++)
        each->data = NULL;
    watched[0] = '\0';
    WEFT_TRY(redirect(library, watched_allocate, watched_free));
    memcpy(watched, library, strlen(library) + 1);
    return WEFT_OK;
}

/* The thread that held the lock does not exist in a forked child. */
static void reset_lock(void)
{
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_lock);
}

weft_status weft_heap_limit(size_t bytes, const char *library)
{
    const char *name = "heap_limit";

    if (library && (strlen(library) > NAME_MAX || strchr(library, '/')))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s: library is \"%.64s\", but must be a file's name without its folder",
                         name, library);
    weft_allocators_find();
    pthread_mutex_lock(&lock);
    const weft_status status = watch(library && bytes != SIZE_MAX ? library : "");
    if (status == WEFT_OK)
        limit = bytes;
    pthread_mutex_unlock(&lock);
    return weft_in(name, status);
}
