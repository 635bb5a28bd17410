#include "net/unix_socket.h"

#include "base/process.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} control;

/* The leading zero byte puts the name in Linux's abstract namespace. */
static socklen_t address_of(const weft_key *key, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                                "weft-%016" PRIx64, key->address);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static struct ucred credentials_of(int fd)
{
    struct ucred credentials = {.uid = (uid_t)-1};
    socklen_t size = sizeof credentials;

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
    return credentials;
}

static weft_status open_socket(int *fd)
{
    weft_process_lock();
    *fd = weft_fd_adopt(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    weft_process_unlock();
    return *fd >= 0 ? WEFT_OK : weft_fail_errno("cannot open a socket to meet the other ranks");
}

static weft_status discard(int *fd, weft_status status)
{
    *fd = weft_discard(*fd);
    return status;
}

weft_status weft_unix_listen(const weft_key *key, int *fd)
{
    struct sockaddr_un address;
    const socklen_t length = address_of(key, &address);

    WEFT_TRY(open_socket(fd));
    if (bind(*fd, (struct sockaddr *)&address, length) == 0 && listen(*fd, SOMAXCONN) == 0)
        return WEFT_OK;
    return discard(fd, errno == EADDRINUSE ? WEFT_OK : weft_fail_errno("cannot listen for ranks"));
}

weft_status weft_unix_connect(const weft_key *key, int *fd)
{
    struct sockaddr_un address;
    const socklen_t length = address_of(key, &address);

    WEFT_TRY(open_socket(fd));
    if (connect(*fd, (struct sockaddr *)&address, length) != 0) {
        const bool not_now = errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR;
        return discard(fd, not_now ? WEFT_OK : weft_fail_errno("cannot reach the other ranks"));
    }
    const uid_t user = credentials_of(*fd).uid;
    if (user != geteuid())
        return discard(fd, weft_fail(WEFT_ERR_INVALID,
                                     "the group is user %u's, but this process is user %u's",
                                     (unsigned)user, (unsigned)geteuid()));
    return WEFT_OK;
}

int weft_unix_accept(int listener)
{
    const int fd = weft_accept(listener);

    if (fd < 0 || credentials_of(fd).uid == geteuid())
        return fd;
    errno = EACCES;
    return weft_discard(fd);
}

pid_t weft_unix_peer(int fd)
{
    return credentials_of(fd).pid;
}

void weft_unix_send(int fd, const void *message, size_t bytes, int attached)
{
    struct iovec data = {(void *)message, bytes};
    struct msghdr packet = {.msg_iov = &data, .msg_iovlen = 1};
    control rights = {.bytes = {0}};

    if (attached >= 0) {
        packet.msg_control = rights.bytes;
        packet.msg_controllen = sizeof rights.bytes;
        rights.header.cmsg_len = CMSG_LEN(sizeof attached);
        rights.header.cmsg_level = SOL_SOCKET;
        rights.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&rights.header), &attached, sizeof attached);
    }
    if (sendmsg(fd, &packet, MSG_NOSIGNAL) < 0)
        shutdown(fd, SHUT_RDWR);
}

weft_io weft_unix_receive(int fd, void *message, size_t bytes, int *attached)
{
    struct iovec data = {message, bytes};
    control rights = {.bytes = {0}};
    struct msghdr packet = {.msg_iov = &data,
                            .msg_iovlen = 1,
                            .msg_control = attached ? rights.bytes : NULL,
                            .msg_controllen = attached ? CMSG_LEN(sizeof(int)) : 0};
    int passed = -1;

    memset(message, 0, bytes);
    weft_process_lock();
    const ssize_t received = recvmsg(fd, &packet, MSG_CMSG_CLOEXEC);
    const bool nothing_yet = received < 0 && (errno == EAGAIN || errno == EINTR);
    if (rights.header.cmsg_type == SCM_RIGHTS && rights.header.cmsg_len == CMSG_LEN(sizeof passed))
        memcpy(&passed, CMSG_DATA(&rights.header), sizeof passed);
    if (attached)
        *attached = weft_fd_adopt(passed);
    weft_process_unlock();
    return received > 0 ? WEFT_IO_DONE : nothing_yet ? WEFT_IO_PENDING : WEFT_IO_CLOSED;
}
