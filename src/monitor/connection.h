/* A rank's TCP connections to its peers' sentinels, the notes on them, and the thread that reads
 * those. Anyone may connect to its port; a line carries notes only after a handshake. */
#ifndef WEFT_MONITOR_CONNECTION_H
#define WEFT_MONITOR_CONNECTION_H

#include "net/handshake.h"

#include <pthread.h>

typedef struct weft_note {
    uint32_t kind;
    uint32_t bytes; /* of the payload that follows */
    uint64_t value;
} weft_note;

typedef struct weft_line {
    struct weft_line *next;
    int fd;
    bool is_dialling; /* until TCP has connected */
    weft_handshake handshake;
    int failure; /* the errno of a write */
    size_t received;
    weft_note note;
    char *payload;

    /* The sentinel's. */
    int rank;      /* -1: not known */
    bool is_known; /* the other end has introduced itself */
    bool is_seeking;
    uint64_t sought;
} weft_line;

typedef struct weft_lines {
    weft_secret secret; /* the group's */
    int listener;
    weft_sockaddr address; /* the listener's */
    /* Called with the lock held. The line is freed after `on_end`, whose code is an errno. */
    void (*on_connected)(void *context, weft_line *line);
    void (*on_note)(void *context, weft_line *line, const weft_note *note, const char *payload);
    void (*on_end)(void *context, weft_line *line, int code);
    void *context;

    /* Set by weft_lines_start. */
    weft_secret listeners_secret;
    pthread_mutex_t lock;
    weft_line *first; /* the newest */
    int events, stop;
    pthread_t thread;
} weft_lines;

/* On failure it has closed the listener. */
weft_status weft_lines_start(weft_lines *lines);

/* Ends the thread. Notes can still be written, without the lock, until the lines are closed. */
void weft_lines_stop(weft_lines *lines);
void weft_lines_close(weft_lines *lines);

/* Does what the thread does, once, without waiting. */
void weft_lines_serve(weft_lines *lines);

/* These two need the lock. Dialling gives NULL and errno on failure. */
weft_line *weft_line_dial(weft_lines *lines, const weft_sockaddr *address, int rank);
void weft_line_write(weft_line *line, weft_note note, const void *payload);

#endif
