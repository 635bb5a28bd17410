/* Anyone on the network may connect. So a visitor gets a fixed buffer, is never waited for, and
 * loses its place to a newer one when all are taken, strangers first. A rank that this befalls
 * tries again. */
#include "bootstrap/store/server.h"

#include "base/process.h"
#include "bootstrap/store/protocol.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CLIENTS = 128, MAX_ENTRIES = 16384, PAUSE_MICROSECONDS = 10000 };

typedef struct client {
    weft_handshake handshake;
    uint64_t last_active; /* a reading of the server's `activity` */
    size_t count;
    char bytes[WEFT_STORE_REQUEST_BYTES];
} client;

struct weft_store_server {
    pthread_t thread;
    int port;
    weft_secret secret;
    uint64_t activity;
    bool has_turned_away;
    struct pollfd fds[MAX_CLIENTS + 1]; /* the visitors, then the listener; -1: free */
    client clients[MAX_CLIENTS];
};

typedef struct entry {
    struct entry *next;
    int port;
    weft_store_request stored;
} entry;

/* They outlive the server: a quick rank may ask for its next group's key while rank 0 still
 * serves the last one's, and must get the answer that the slow ranks will. */
static entry *entries; /* under the process lock */
static int entry_count;

/* Leaves what is stored in the request. False if that would take one entry too many. */
static bool agree(int port, weft_store_request *request)
{
    entry *found = entries;

    while (found && (found->port != port || strcmp(found->stored.key, request->key) != 0))
        found = found->next;
    if (found)
        *request = found->stored;
    if (found || request->value[0] == '\0')
        return true;
    if (entry_count == MAX_ENTRIES || !(found = malloc(sizeof *found)))
        return false;
    *found = (entry){entries, port, *request};
    entries = found;
    entry_count++;
    return true;
}

/* A connection has room for this much, unless its client does not read. */
static bool reply(int fd, const char *text)
{
    char bytes[WEFT_STORE_REQUEST_BYTES];
    return weft_tcp_write(fd, bytes, weft_store_string_write(text, bytes), &(size_t){0}) ==
           WEFT_IO_DONE;
}

/* This and the next two return false to close the connection. */
static bool authenticate(weft_store_server *self, weft_handshake *handshake, int fd,
                         const char *message)
{
    char text[WEFT_STORE_TEXT_BYTES];
    weft_proof proof;
    const bool is_valid = weft_store_proof_parse(message, &proof) &&
                          weft_handshake_verify(handshake, &proof) == WEFT_OK;

    if (weft_handshake_is_done(handshake))
        return true;
    self->has_turned_away |= !is_valid;
    proof = (weft_proof){{0}};
    if (is_valid && weft_handshake_compose(handshake, &proof) != WEFT_OK)
        return false;
    weft_store_proof_format(&proof, text);
    return reply(fd, text) && is_valid;
}

static bool answer(const weft_store_server *self, int fd, weft_store_request *request)
{
    if (strcmp(request->key, "/" WEFT_TURNED_AWAY_ENTRY) == 0)
        return reply(fd, self->has_turned_away ? "yes" : "");
    weft_process_lock();
    const bool agreed = agree(self->port, request);
    weft_process_unlock();
    return agreed && reply(fd, request->value);
}

static bool take_requests(weft_store_server *self, client *peer, int fd)
{
    const weft_io result = weft_tcp_read(fd, peer->bytes, sizeof peer->bytes, &peer->count);
    weft_store_request request;
    weft_parse outcome;
    size_t taken;

    while ((outcome = weft_store_request_parse(peer->bytes, peer->count, &request, &taken)) ==
           WEFT_PARSED) {
        if (!(weft_handshake_is_done(&peer->handshake)
                  ? answer(self, fd, &request)
                  : authenticate(self, &peer->handshake, fd, request.key)))
            return false;
        peer->count -= taken;
        memmove(peer->bytes, peer->bytes + taken, peer->count);
    }
    self->has_turned_away |= outcome == WEFT_MALFORMED;
    return outcome == WEFT_INCOMPLETE && result != WEFT_IO_CLOSED;
}

static void serve(weft_store_server *self, size_t slot)
{
    self->clients[slot].last_active = ++self->activity;
    if (take_requests(self, &self->clients[slot], self->fds[slot].fd))
        return;
    weft_fd_close(self->fds[slot].fd);
    self->fds[slot].fd = -1;
}

static bool is_evicted_before(const client *a, const client *b)
{
    const bool is_unverified = weft_handshake_is_unverified(&a->handshake);
    return is_unverified != weft_handshake_is_unverified(&b->handshake)
               ? is_unverified
               : a->last_active < b->last_active;
}

static size_t find_slot(const weft_store_server *self)
{
    size_t best = 0;

    for (size_t slot = 0; slot < MAX_CLIENTS; slot++) {
        if (self->fds[slot].fd < 0)
            return slot;
        best = is_evicted_before(&self->clients[slot], &self->clients[best]) ? slot : best;
    }
    return best;
}

static void *run(void *context)
{
    weft_store_server *self = context;

    for (;;) {
        const bool polled = poll(self->fds, MAX_CLIENTS + 1, -1) > 0;
        for (size_t slot = 0; polled && slot < MAX_CLIENTS; slot++)
            if (self->fds[slot].fd >= 0 && self->fds[slot].revents)
                serve(self, slot);

        const int fd = weft_accept(self->fds[MAX_CLIENTS].fd);
        if (fd >= 0) {
            const size_t slot = find_slot(self);
            weft_fd_close(self->fds[slot].fd);
            self->fds[slot].fd = fd;
            self->clients[slot] = (client){.handshake = {self->secret}};
            serve(self, slot);
        } else if (errno == EINVAL) { /* the listener was shut down */
            return NULL;
        } else if (errno != EAGAIN || !polled) { /* descriptors have run out */
            usleep(PAUSE_MICROSECONDS);
        }
    }
}

static bool listens_at(int port)
{
    DIR *fds = opendir("/proc/self/fd");
    bool found = false;

    for (const struct dirent *each; fds && !found && (each = readdir(fds));) {
        const int fd = (int)strtol(each->d_name, NULL, 10);
        weft_sockaddr own = {0};
        int listens = 0;
        found = getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ==
                    0 &&
                listens && getsockname(fd, &own.any, &(socklen_t){sizeof own}) == 0 &&
                own.any.sa_family != AF_UNIX && weft_sockaddr_port(&own) == port;
    }
    if (fds)
        closedir(fds);
    return found;
}

/* Linux stalls for an RCU grace period when it grows the descriptor table of a process with several
 * threads. So this grows it before the server's thread exists. */
static void make_room_for_descriptors(int listener)
{
    const int highest = fcntl(listener, F_DUPFD_CLOEXEC, listener + MAX_CLIENTS);

    if (highest >= 0)
        close(highest);
}

weft_status weft_store_server_start(weft_sockaddr address, const weft_secret *secret,
                                    weft_store_server **server)
{
    int listener;

    *server = NULL;
    WEFT_TRY(weft_hmac_load(NULL));
    weft_status status = weft_tcp_listen(&address, &listener);
    if (status != WEFT_OK)
        return errno == EADDRINUSE && listens_at(weft_sockaddr_port(&address))
                   ? WEFT_OK
                   : weft_in("rank 0 must host the store", status);

    make_room_for_descriptors(listener);
    weft_store_server *self = weft_calloc(sizeof *self, "the store");
    if (self) {
        self->port = weft_sockaddr_port(&address);
        self->secret = *secret;
        for (size_t slot = 0; slot <= MAX_CLIENTS; slot++)
            self->fds[slot] = (struct pollfd){slot < MAX_CLIENTS ? -1 : listener, POLLIN, 0};
    }
    status = self ? weft_thread_start(&self->thread, "weft-store", run, self) : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK) {
        *server = self;
    } else {
        weft_fd_close(listener);
        free(self);
    }
    return status;
}

void weft_store_server_stop(weft_store_server *server)
{
    if (!server)
        return;
    shutdown(server->fds[MAX_CLIENTS].fd, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    for (size_t slot = 0; slot <= MAX_CLIENTS; slot++)
        weft_fd_close(server->fds[slot].fd);
    free(server);
}
