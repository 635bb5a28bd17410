/* Unix sockets at a key's address. They have no file, so a kill leaves nothing.
 *
 * All are adopted descriptors that never block, and only ever lead to this user's processes. */
#ifndef WEFT_NET_UNIX_SOCKET_H
#define WEFT_NET_UNIX_SOCKET_H

#include "base/secret.h"
#include "net/tcp.h"

/* Both give -1 for "not now": the address is taken, or nobody accepts there. */
weft_status weft_unix_listen(const weft_key *key, int *fd);
weft_status weft_unix_connect(const weft_key *key, int *fd);

/* -1 if nobody is waiting, or with EACCES if the client was another user's and is rejected. */
int weft_unix_accept(int listener);

pid_t weft_unix_peer(int fd);

/* Sends one message, with the descriptor `attached` unless that is -1. A failure shows on the
 * receiving side, as a closed connection. */
void weft_unix_send(int fd, const void *message, size_t bytes, int attached);

/* A shorter message is filled up with zeros. `attached` may be NULL; it gets -1 if no descriptor
 * came, or if there was no room for one. */
weft_io weft_unix_receive(int fd, void *message, size_t bytes, int *attached);

#endif
