#include "monitor/connection.h"

#include "transport/transport.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* What has arrived is still read, because the peer's GOODBYE or BREAK may be there. */
static void fail_writes(weft_connection *self, int code)
{
    self->write_error = code;
    self->queued = 0;
    shutdown(self->socket.fd, SHUT_RD);
}

static void flush(weft_server *server, weft_connection *self)
{
    size_t sent = 0;

    if (weft_tcp_write(self->socket.fd, self->send_queue, self->queued, &sent) == WEFT_IO_CLOSED)
        fail_writes(self, errno);
    else if (sent > 0)
        memmove(self->send_queue, self->send_queue + sent, self->queued -= sent);
    weft_server_want_room(server, &self->socket, self->queued > 0);
}

void weft_connection_send(weft_server *server, weft_connection *self, weft_monitor_msg msg,
                          const void *payload)
{
    const size_t queued = self->queued + sizeof msg + msg.bytes;

    if (self->write_error != 0)
        return;
    char *queue = realloc(self->send_queue, queued);
    if (!queue) {
        fail_writes(self, ENOMEM);
        return;
    }
    memcpy(queue + self->queued, &msg, sizeof msg);
    if (msg.bytes > 0)
        memcpy(queue + queued - msg.bytes, payload, msg.bytes);
    self->send_queue = queue;
    self->queued = queued;
    flush(server, self);
}

static int code_of(const weft_connection *self, weft_io result)
{
    if (result != WEFT_IO_DONE && self->write_error != 0)
        return self->write_error;
    return result == WEFT_IO_DONE ? 0 : result == WEFT_IO_PENDING ? EAGAIN : errno;
}

int weft_connection_advance(weft_server *server, weft_connection *self)
{
    flush(server, self);
    const int code =
        code_of(self, weft_handshake_advance(&self->socket.handshake, self->socket.fd));
    return code == EACCES ? EPROTO : code;
}

int weft_connection_receive(weft_connection *self)
{
    weft_monitor_msg *msg = &self->msg;
    const int fd = self->socket.fd;

    if (self->msg_received < sizeof *msg) {
        const int code = code_of(self, weft_tcp_read(fd, msg, sizeof *msg, &self->msg_received));
        if (code != 0 || msg->bytes > WEFT_TRANSPORT_ADDRESS_BYTES)
            return code != 0 ? code : EPROTO;
        free(self->payload);
        if (!(self->payload = malloc(msg->bytes + 1)))
            return ENOMEM;
    }
    const weft_io result = weft_tcp_read(fd, self->payload, msg->bytes, &self->payload_received);
    if (result == WEFT_IO_DONE)
        self->msg_received = self->payload_received = 0;
    return code_of(self, result);
}

void weft_connection_free(weft_socket *socket)
{
    free(((weft_connection *)socket)->send_queue);
    free(((weft_connection *)socket)->payload);
}
