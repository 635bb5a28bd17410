/* The messages between the monitors of a job's ranks, and a TCP connection that carries them after
 * a handshake. Nothing here waits for the peer. All functions need the server's lock. */
#ifndef WEFT_MONITOR_CONNECTION_H
#define WEFT_MONITOR_CONNECTION_H

#include "net/server.h"

/* A change of these raises WEFT_PROTOCOL. */
typedef enum weft_monitor_msg_kind {
    /* Between routers. */
    WEFT_MSG_CONNECT, /* from the rank `value` of the job */
    WEFT_MSG_ACCEPT,
    WEFT_MSG_REJECT, /* the two ranks have another connection */
    WEFT_MSG_LOOKUP, /* of the subgroup with the address `value`, on a connection of its own */
    WEFT_MSG_FOUND,  /* at the port `value` */
    WEFT_MSG_REPORT, /* from `weft status`, on a connection of its own; the answer has weft_reports
                      */

    /* To a group. */
    WEFT_MSG_HELLO,    /* with the sender's transport address; `value` is its id for the group */
    WEFT_MSG_NO_GROUP, /* answers HELLO: the sender has destroyed or never started the group */
    WEFT_MSG_QUERY,
    WEFT_MSG_STATUS,  /* answers QUERY, with a weft_rank_status and a weft_chain */
    WEFT_MSG_FAILURE, /* of the sender's other group, with its text; empty: the sender went on */
    WEFT_MSG_CLOSING, /* the sender makes no more calls */
    WEFT_MSG_GOODBYE, /* the sender has destroyed the group */
    WEFT_MSG_DEATH,   /* of the rank `value`, with the text of its last FAILURE */
    WEFT_MSG_BREAK,   /* with the weft_error */
    WEFT_MSG_KINDS
} weft_monitor_msg_kind;

typedef struct weft_monitor_msg {
    uint32_t kind;
    uint32_t bytes; /* of the payload that follows */
    uint64_t group; /* the receiver's id for the group */
    uint64_t value;
} weft_monitor_msg;

typedef struct weft_connection {
    weft_socket socket;
    char *send_queue; /* the bytes that the socket has not taken yet */
    size_t queued, msg_received, payload_received;
    int write_error; /* an errno */
    weft_monitor_msg msg;
    char *payload;

    /* The router's. */
    int peer;
    bool is_established, is_lookup;
    uint64_t lookup_address;
} weft_connection;

void weft_connection_send(weft_server *server, weft_connection *self, weft_monitor_msg msg,
                          const void *payload);

/* These two return 0 when done, EAGAIN, or why the connection has ended. The first writes what is
 * queued and advances the handshake. The second reads into `msg` and `payload`. */
int weft_connection_advance(weft_server *server, weft_connection *self);
int weft_connection_receive(weft_connection *self);

/* As the server's `on_close`. */
void weft_connection_free(weft_socket *socket);

#endif
