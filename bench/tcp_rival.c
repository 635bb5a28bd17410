/* A rival of weft bench that bounds a checked broadcast between 2 ranks. It does only what the
 * check needs: each rank sends a header over a bare socket and polls for the other's, and the
 * root's header is followed by the data. bench/network.py builds it, and runs it in a network
 * namespace, where the port is free. */
#include "bench/rival.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PORT = 29502, CONNECT_TRIES = 10000, HEADER_BYTES = 32, FLOAT32_BYTES = 4 };

static int fd = -1;

static int accept_peer(const struct sockaddr_in *address)
{
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    int peer = -1;

    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, (const struct sockaddr *)address, sizeof *address) == 0 &&
        listen(listener, 1) == 0)
        peer = accept(listener, NULL, NULL);
    close(listener);
    return peer;
}

static int connect_to_peer(const struct sockaddr_in *address)
{
    for (int i = 0; i < CONNECT_TRIES; i++) {
        const int peer = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(peer, (const struct sockaddr *)address, sizeof *address) == 0)
            return peer;
        close(peer);
        usleep(1000);
    }
    return -1;
}

static const char *open_socket(int rank, int size)
{
    const struct sockaddr_in address = {AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}};

    if (size != 2)
        return "it needs 2 ranks";
    if ((fd = rank == 0 ? accept_peer(&address) : connect_to_peer(&address)) < 0)
        return strerror(errno);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return NULL;
}

/* Sends or receives a header and its data. Returns whether all of both has moved. */
static bool transfer(bool sends, char *data, size_t bytes)
{
    char header[HEADER_BYTES] = {0};
    struct iovec parts[] = {{header, sizeof header}, {data, bytes}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};

    while (parts[0].iov_len + parts[1].iov_len > 0) {
        ssize_t moved =
            sends ? sendmsg(fd, &message, MSG_NOSIGNAL) : recvmsg(fd, &message, MSG_DONTWAIT);
        if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR))
            return false;
        for (struct iovec *part = parts; moved > 0; part++) {
            const size_t taken = (size_t)moved < part->iov_len ? (size_t)moved : part->iov_len;
            *part = (struct iovec){(char *)part->iov_base + taken, part->iov_len - taken};
            moved -= (ssize_t)taken;
        }
    }
    return true;
}

static const char *run_broadcast(const bench_call *call)
{
    const size_t bytes = call->dst.count * FLOAT32_BYTES;
    const bool is_root = call->rank == 0;

    if (call->operation != BENCH_BROADCAST || call->dst.dtype != WEFT_FLOAT32)
        return "it only broadcasts float32";
    if (!transfer(true, call->dst.data, is_root ? bytes : 0) ||
        !transfer(false, call->dst.data, is_root ? 0 : bytes))
        return "the connection failed";
    return NULL;
}

static void close_socket(void)
{
    close(fd);
}

const bench_rival weft_rival = {open_socket, run_broadcast, close_socket};
