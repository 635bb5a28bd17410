/* The messages between the remote monitors of a job's ranks. A change raises WEFT_PROTOCOL. */
#ifndef WEFT_MONITOR_MESSAGE_H
#define WEFT_MONITOR_MESSAGE_H

#include <stdint.h>

typedef enum weft_monitor_msg_kind {
    /* Between routers. */
    WEFT_MSG_CONNECT, /* from the rank `value` of the job */
    WEFT_MSG_ACCEPT,
    WEFT_MSG_REJECT, /* the two ranks have another connection */
    WEFT_MSG_LOOKUP, /* of the subgroup with the address `value`, on a connection of its own */
    WEFT_MSG_FOUND,  /* at the port `value` */

    /* To a group. */
    WEFT_MSG_HELLO,    /* with the sender's transport address; `value` is its id for the group */
    WEFT_MSG_NO_GROUP, /* answers HELLO: the sender has destroyed or never started the group */
    WEFT_MSG_QUERY,
    WEFT_MSG_STATUS,  /* answers QUERY, with a weft_report and a weft_chain */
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

#endif
