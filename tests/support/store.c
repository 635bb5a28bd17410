#include "support/store.h"

#include "support/harness.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { CAPACITY = 16384, TEXT_BYTES = 128 };

typedef struct table {
    atomic_int draft_count;
    atomic_int entries[CAPACITY]; /* each one more than the index of its draft; 0: free */
    struct {
        char key[TEXT_BYTES], value[TEXT_BYTES];
    } drafts[CAPACITY];
} table;

static weft_status agree(void *context, const char *key, char *value, size_t capacity)
{
    table *self = context;
    int draft = 0;

    for (int i = 0;; i++) {
        int taken = self->entries[i];
        if (taken == 0 && draft == 0 && *value) {
            CHECK((draft = ++self->draft_count) < CAPACITY);
            snprintf(self->drafts[draft - 1].key, TEXT_BYTES, "%s", key);
            snprintf(self->drafts[draft - 1].value, TEXT_BYTES, "%s", value);
        }
        if (taken == 0 && atomic_compare_exchange_strong(&self->entries[i], &taken, draft))
            break;
        if (strcmp(self->drafts[taken - 1].key, key) == 0) {
            snprintf(value, capacity, "%s", self->drafts[taken - 1].value);
            break;
        }
    }
    return WEFT_OK;
}

weft_store test_store_create(void)
{
    void *memory =
        mmap(NULL, sizeof(table), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    CHECK(memory != MAP_FAILED);
    return (weft_store){agree, memory};
}

void test_store_destroy(weft_store store)
{
    munmap(store.context, sizeof(table));
}
