/* A store in memory that forked ranks share. It needs no descriptor, and survives any kill. */
#ifndef WEFT_SUPPORT_STORE_H
#define WEFT_SUPPORT_STORE_H

#include <weft/group.h>

weft_store test_store_create(void);
void test_store_destroy(weft_store store);

#endif
