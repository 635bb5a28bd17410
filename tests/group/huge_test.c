/* Counts past 2^31. The buffers are one small file mapped again and again, except for their ends,
 * so the test needs little memory, and a count cut to 32 bits would leave an end untouched. */
#include "support/harness.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WINDOW ((size_t)4 << 20)
#define BODY ((size_t)1 << 31)
#define COUNT (BODY + 1000)

static uint8_t *map_buffer(int body_value, int end_value)
{
    const int fd = memfd_create("window", 0);
    uint8_t *base = mmap(NULL, BODY + WINDOW, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    CHECK(fd >= 0 && base != MAP_FAILED && ftruncate(fd, WINDOW) == 0);
    for (size_t at = 0; at < BODY; at += WINDOW)
        CHECK(mmap(base + at, WINDOW, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                   fd, 0) != MAP_FAILED);
    close(fd);
    memset(base, body_value, WINDOW);
    memset(base + BODY, end_value, WINDOW);
    return base;
}

static void check_buffer(const uint8_t *data, int body_value, int end_value)
{
    CHECK_EQ(data[0], body_value);
    CHECK_EQ(data[BODY - 1], body_value);
    CHECK_EQ(data[BODY], end_value);
    CHECK_EQ(data[COUNT - 1], end_value);
    CHECK_EQ(data[COUNT], 0);
}

static void counts_past_31_bits(weft_test *t)
{
    const weft_buffer src = {map_buffer(1 + t->rank, 10 + t->rank), COUNT, WEFT_UINT8, NULL};
    const weft_buffer dst = {map_buffer(0, 0), COUNT, WEFT_UINT8, NULL};
    const int64_t matrix[] = {0, (int64_t)COUNT, (int64_t)COUNT, 0};
    const int peer = 1 - t->rank;

    CHECK_OK(weft_all_to_all_vc(t->group, src, dst, matrix, 4, NULL));
    check_buffer(dst.data, 1 + peer, 10 + peer);
    CHECK_OK(weft_all_reduce(t->group, src, dst, WEFT_SUM, NULL));
    check_buffer(dst.data, 3, 21);
    CHECK_OK(weft_batch_send_recv(
        t->group, (weft_p2p_op[]){{WEFT_SEND, src, peer, 0}, {WEFT_RECV, dst, peer, 0}}, 2, NULL));
    check_buffer(dst.data, 1 + peer, 10 + peer);
}

int main(void)
{
    RUN(counts_past_31_bits, 2, .processes = true);
    return test_finish();
}
