#include "net/handshake.h"

#include <errno.h>
#include <string.h>

weft_status weft_handshake_secret(const weft_secret *secret, const weft_sockaddr *server,
                                  weft_secret *bound)
{
    const weft_text name = weft_sockaddr_text(server);
    return weft_hmac(secret, "server", name.chars, strlen(name.chars), bound);
}

/* Takes in the nonce of the next message, and computes the HMAC that the message must have. */
static weft_status sign(weft_handshake *self, const uint64_t nonce[2], weft_secret *mac)
{
    const char purpose[] = {(char)('1' + self->messages), '\0'};

    if (self->messages == 0 || self->messages == 1)
        memcpy(self->nonces[self->messages], nonce, sizeof *self->nonces);
    return weft_hmac(&self->secret, purpose, self->nonces, sizeof self->nonces, mac);
}

weft_status weft_handshake_compose(weft_handshake *self, weft_proof *message)
{
    WEFT_TRY(weft_random(message->nonce, sizeof message->nonce));
    WEFT_TRY(sign(self, message->nonce, &message->mac));
    self->messages++;
    return WEFT_OK;
}

weft_status weft_handshake_verify(weft_handshake *self, const weft_proof *message)
{
    weft_secret mac;

    WEFT_TRY(sign(self, message->nonce, &mac));
    if (!weft_secrets_equal(&mac, &message->mac))
        return weft_fail(WEFT_ERR_REFUSED, "what answers there has another secret");
    self->messages++;
    return WEFT_OK;
}

static bool sends_next(const weft_handshake *self)
{
    return (self->messages % 2 == 0) == self->is_client;
}

static weft_io closed(int code)
{
    errno = code;
    return WEFT_IO_CLOSED;
}

/* A new connection has room for a message, so a partial write is a failure. */
static weft_io send_next(weft_handshake *self, int fd)
{
    weft_proof message;

    if (weft_handshake_compose(self, &message) != WEFT_OK)
        return closed(ENOMEM);
    const weft_io result = weft_tcp_write(fd, &message, sizeof message, &(size_t){0});
    return result == WEFT_IO_PENDING ? closed(EPIPE) : result;
}

static weft_io receive_next(weft_handshake *self, int fd)
{
    static const weft_proof refusal;
    const weft_io result =
        weft_tcp_read(fd, &self->incoming, sizeof self->incoming, &self->received);

    if (result != WEFT_IO_DONE)
        return result;
    self->received = 0;
    const weft_status status = weft_handshake_verify(self, &self->incoming);
    if (status != WEFT_ERR_REFUSED)
        return status == WEFT_OK ? WEFT_IO_DONE : closed(ENOMEM);
    if (!self->is_client)
        weft_tcp_write(fd, &refusal, sizeof refusal, &(size_t){0});
    return closed(EACCES);
}

weft_io weft_handshake_advance(weft_handshake *self, int fd)
{
    weft_io result = WEFT_IO_DONE;

    if (weft_handshake_is_done(self))
        return result;
    /* A caller's thread may get here on the way to reporting an error of its own. */
    const weft_error kept = weft_error_save();
    while (result == WEFT_IO_DONE && !weft_handshake_is_done(self))
        result = sends_next(self) ? send_next(self, fd) : receive_next(self, fd);
    const int code = errno;
    weft_error_raise(&kept);
    errno = code;
    return result;
}

weft_status weft_handshake_connect(const weft_sockaddr *server, const weft_secret *secret,
                                   weft_tcp_wait *wait)
{
    weft_handshake self = {*secret, .is_client = true};
    weft_proof message;

    if ((wait->fd = weft_tcp_connect(server)) < 0)
        return errno == EMFILE || errno == ENFILE
                   ? weft_fail_errno("cannot reach the other ranks")
                   : weft_fail(WEFT_ERR_PEER_LOST, "%s", strerror(errno));
    WEFT_TRY(weft_handshake_compose(&self, &message));
    WEFT_TRY(weft_tcp_send(wait, &message, sizeof message));
    WEFT_TRY(weft_tcp_receive(wait, &message, sizeof message));
    WEFT_TRY(weft_handshake_verify(&self, &message));
    WEFT_TRY(weft_handshake_compose(&self, &message));
    return weft_tcp_send(wait, &message, sizeof message);
}
