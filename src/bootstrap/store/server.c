/* A client gets a fixed buffer. A rank whose connection is evicted connects again. */
#include "bootstrap/store/server.h"

#include "base/numbers.h"
#include "base/process.h"
#include "bootstrap/store/protocol.h"
#include "net/server.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { FEWEST_CLIENTS = 8, MAX_CLIENTS = 128, MAX_ENTRIES = 16384 };

typedef struct client {
    weft_socket socket;
    size_t count;
    char bytes[WEFT_STORE_REQUEST_BYTES];
} client;

struct weft_store_server {
    weft_server server;
    int port;
    bool has_turned_away;
};

typedef struct entry {
    struct entry *next;
    int port;
    weft_store_request stored;
} entry;

/* The entries outlive the server: a quick rank may ask for its next group's key while rank 0 still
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

static bool serve(void *context, weft_socket *socket)
{
    weft_store_server *self = context;
    client *peer = (client *)socket;
    const int fd = socket->fd;
    const weft_io result = weft_tcp_read(fd, peer->bytes, sizeof peer->bytes, &peer->count);
    weft_store_request request;
    weft_parse outcome;
    size_t taken;

    while ((outcome = weft_store_request_parse(peer->bytes, peer->count, &request, &taken)) ==
           WEFT_PARSED) {
        if (!(weft_handshake_is_done(&socket->handshake)
                  ? answer(self, fd, &request)
                  : authenticate(self, &socket->handshake, fd, request.key)))
            return false;
        peer->count -= taken;
        memmove(peer->bytes, peer->bytes + taken, peer->count);
    }
    self->has_turned_away |= outcome == WEFT_MALFORMED;
    return outcome == WEFT_INCOMPLETE && result != WEFT_IO_CLOSED;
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

/* The rank that serves needs descriptors for its own start-up too. */
static int most_clients(void)
{
    struct rlimit limit = {RLIM_INFINITY};

    getrlimit(RLIMIT_NOFILE, &limit);
    return (int)weft_max(weft_min(limit.rlim_cur / 4, MAX_CLIENTS), FEWEST_CLIENTS);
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
    if (self)
        *self = (weft_store_server){
            {listener, weft_accept, sizeof(client), most_clients(), serve, NULL, self, *secret},
            weft_sockaddr_port(&address)};
    status = self ? weft_server_start(&self->server, "weft-store") : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK) {
        *server = self;
        return WEFT_OK;
    }
    weft_fd_close(listener);
    free(self);
    return status;
}

void weft_store_server_stop(weft_store_server *server)
{
    if (!server)
        return;
    weft_server_stop(&server->server);
    weft_fd_close(server->server.listener);
    free(server);
}
