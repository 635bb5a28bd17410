/* The store that rank 0 hosts during start-up, where nobody else does. */
#ifndef WEFT_BOOTSTRAP_STORE_SERVER_H
#define WEFT_BOOTSTRAP_STORE_SERVER_H

#include "base/secret.h"
#include "net/tcp.h"

typedef struct weft_store_server weft_store_server;

/* Has a value once the server has turned a process away. */
#define WEFT_TURNED_AWAY_ENTRY "weft-turned-away"

/* Serves those who know `secret` from a thread, on that address alone. If this process has a store
 * at that port already, such as PyTorch's, `*server` is NULL. Another's is an error: it may be an
 * earlier run's. */
weft_status weft_store_server_start(weft_sockaddr address, const weft_secret *secret,
                                    weft_store_server **server);

/* Takes NULL too. */
void weft_store_server_stop(weft_store_server *server);

#endif
