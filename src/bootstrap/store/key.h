/* Stores, and agreeing in one on a key: the bootstrap's address, and the secret that admits a rank.
 */
#ifndef WEFT_BOOTSTRAP_STORE_KEY_H
#define WEFT_BOOTSTRAP_STORE_KEY_H

#include "base/secret.h"

#include <weft/group.h>

/* A store with one file for each key. `path` is made if it is missing, and must outlive the store.
 */
weft_store weft_directory_store(const char *path);

/* Calls a store that may be the caller's, and so may forget its message or its final zero. */
weft_status weft_store_agree(const weft_store *store, const char *name, char *value,
                             size_t capacity);

#define WEFT_KEY_ENTRY "weft-key"

/* Every rank proposes a key and gets the first one proposed. So no rank waits for another here,
 * and a key left by an earlier run serves as well as a new one. */
weft_status weft_key_agree(const weft_store *store, weft_key *key);

/* The key of another group of the same job. */
weft_key weft_key_derive(weft_key parent, uint64_t label);

/* Adds to this thread's last error, if `status` is a timeout, that a process was turned away. */
void weft_report_turned_away(weft_status status);

#endif
