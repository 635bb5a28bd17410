#include "base/pages.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* since Linux 5.14 */
#endif

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    /* Fewer faults are not worth a system call to look for them. */
    MIN_POPULATED_BYTES = 128 << 10,
};

static weft_span whole_pages(const void *data, size_t bytes, size_t page)
{
    const size_t skip = -(uintptr_t)data % page;
    return (weft_span){skip, (bytes - weft_min(skip, bytes)) / page * page};
}

static void prefer_huge(void *data, size_t bytes)
{
    const weft_span pages = whole_pages(data, bytes, HUGE_PAGE_BYTES);

    if (pages.count > 0)
        madvise((char *)data + pages.start, pages.count, MADV_HUGEPAGE);
}

/* A last huge page is worth having if half of it is used. */
void *weft_pages_allocate(size_t bytes)
{
    const size_t huge = (bytes + HUGE_PAGE_BYTES / 2) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    void *data;

    if (posix_memalign(&data, huge > 0 ? HUGE_PAGE_BYTES : WEFT_CACHE_LINE,
                       weft_max(bytes, huge)) != 0)
        return NULL;
    prefer_huge(data, huge);
    return data;
}

/* Only the last whole page is tested for residency. */
void weft_pages_populate(void *data, size_t bytes)
{
    const size_t page = (size_t)getpagesize();
    const weft_span pages = whole_pages(data, bytes, page);
    unsigned char resident = 1;

    if (bytes < MIN_POPULATED_BYTES || pages.count == 0 ||
        mincore((char *)data + pages.start + pages.count - page, page, &resident) != 0 ||
        (resident & 1))
        return;
    prefer_huge(data, bytes);
    madvise((char *)data + pages.start, pages.count, MADV_POPULATE_WRITE);
}
