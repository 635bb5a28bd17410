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

enum { MAX_VISITORS = 128, MAX_ENTRIES = 16384, PAUSE_MICROSECONDS = 10000 };

typedef struct visitor {
    weft_handshake handshake;
    uint64_t last_visit; /* a reading of the server's `visits` */
    size_t count;
    char bytes[WEFT_STORE_REQUEST_BYTES];
} visitor;

struct weft_store_server {
    pthread_t thread;
    int port;
    weft_secret secret;
    uint64_t visits;
    bool has_turned_away;
    struct pollfd fds[MAX_VISITORS + 1]; /* the visitors, then the listener; -1: free */
    visitor visitors[MAX_VISITORS];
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
           WEFT_WHOLLY;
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

static bool take_requests(weft_store_server *self, visitor *guest, int fd)
{
    const weft_flow flow = weft_tcp_read(fd, guest->bytes, sizeof guest->bytes, &guest->count);
    weft_store_request request;
    weft_parse outcome;
    size_t taken;

    while ((outcome = weft_store_request_parse(guest->bytes, guest->count, &request, &taken)) ==
           WEFT_PARSED) {
        if (!(weft_handshake_is_done(&guest->handshake)
                  ? answer(self, fd, &request)
                  : authenticate(self, &guest->handshake, fd, request.key)))
            return false;
        guest->count -= taken;
        memmove(guest->bytes, guest->bytes + taken, guest->count);
    }
    self->has_turned_away |= outcome == WEFT_MALFORMED;
    return outcome == WEFT_INCOMPLETE && flow != WEFT_CUT;
}

static void serve(weft_store_server *self, size_t place)
{
    self->visitors[place].last_visit = ++self->visits;
    if (take_requests(self, &self->visitors[place], self->fds[place].fd))
        return;
    weft_fd_close(self->fds[place].fd);
    self->fds[place].fd = -1;
}

static bool goes_before(const visitor *a, const visitor *b)
{
    const bool is_stranger = weft_handshake_is_stranger(&a->handshake);
    return is_stranger != weft_handshake_is_stranger(&b->handshake) ? is_stranger
                                                                    : a->last_visit < b->last_visit;
}

static size_t find_place(const weft_store_server *self)
{
    size_t best = 0;

    for (size_t place = 0; place < MAX_VISITORS; place++) {
        if (self->fds[place].fd < 0)
            return place;
        best = goes_before(&self->visitors[place], &self->visitors[best]) ? place : best;
    }
    return best;
}

static void *run(void *context)
{
    weft_store_server *self = context;

    for (;;) {
        const bool polled = poll(self->fds, MAX_VISITORS + 1, -1) > 0;
        for (size_t place = 0; polled && place < MAX_VISITORS; place++)
            if (self->fds[place].fd >= 0 && self->fds[place].revents)
                serve(self, place);

        const int fd = weft_tcp_accept(self->fds[MAX_VISITORS].fd);
        if (fd >= 0) {
            const size_t place = find_place(self);
            weft_fd_close(self->fds[place].fd);
            self->fds[place].fd = fd;
            self->visitors[place] = (visitor){.handshake = {self->secret}};
            serve(self, place);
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
    const int highest = fcntl(listener, F_DUPFD_CLOEXEC, listener + MAX_VISITORS);

    if (highest >= 0)
        close(highest);
}

weft_status weft_store_server_start(weft_sockaddr endpoint, const weft_secret *secret,
                                    weft_store_server **server)
{
    int listener;

    *server = NULL;
    WEFT_TRY(weft_hmac_load(NULL));
    weft_status status = weft_tcp_listen(&endpoint, &listener);
    if (status != WEFT_OK)
        return errno == EADDRINUSE && listens_at(weft_sockaddr_port(&endpoint))
                   ? WEFT_OK
                   : weft_in("rank 0 must host the store", status);

    make_room_for_descriptors(listener);
    weft_store_server *self = weft_calloc(sizeof *self, "the store");
    if (self) {
        self->port = weft_sockaddr_port(&endpoint);
        self->secret = *secret;
        for (size_t place = 0; place <= MAX_VISITORS; place++)
            self->fds[place] = (struct pollfd){place < MAX_VISITORS ? -1 : listener, POLLIN, 0};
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
    shutdown(server->fds[MAX_VISITORS].fd, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    for (size_t place = 0; place <= MAX_VISITORS; place++)
        weft_fd_close(server->fds[place].fd);
    free(server);
}
