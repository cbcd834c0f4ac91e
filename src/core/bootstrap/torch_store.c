/* A client for the three requests of PyTorch's TCPStore that start-up needs. A request is a code of
 * one byte and its arguments; a text is its length in 64 bits and its bytes. */
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/launcher.h"
#include "utils/buffer.h"
#include "utils/socket.h"
#include "utils/text.h"

enum { VALIDATE = 0, SET = 1, GET = 3, WAIT = 6, MAGIC = 0x3c85f7ce, MAX_ADDRESSES = 4 };

static void add_code(buffer_t *out, int code)
{
    buffer_add(out, &(char){(char)code}, 1);
}

static void add_text(buffer_t *out, const char *text)
{
    buffer_add(out, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    buffer_add(out, text, strlen(text));
}

static int receive_value(int fd, char *value, double deadline)
{
    uint64_t length = 0;
    int error = socket_receive(fd, &length, sizeof(length), NULL, deadline);
    if (error || length >= NOTICE_BYTES)
        return error ? error : EPROTO;
    value[length] = '\0';
    return socket_receive(fd, value, length, NULL, deadline);
}

/* Sets the key if there is a value to give, waits for it to be there, and gets it. */
static int send_requests(int fd, const char *key, const char *given, char *value, double deadline)
{
    buffer_t out = {0};
    add_code(&out, VALIDATE);
    buffer_add(&out, &(uint32_t){MAGIC}, sizeof(uint32_t));
    if (given) {
        add_code(&out, SET);
        add_text(&out, key);
        add_text(&out, given);
    }
    add_code(&out, WAIT);
    buffer_add(&out, &(uint64_t){1}, sizeof(uint64_t));
    add_text(&out, key);
    size_t first_part = out.bytes;
    add_code(&out, GET);
    add_text(&out, key);

    int error = out.failed ? ENOMEM : socket_send(fd, out.data, first_part, -1, deadline);
    if (!error)
        error = socket_receive(fd, &(char){0}, 1, NULL, deadline);
    if (!error)
        error = socket_send(fd, out.data + first_part, out.bytes - first_part, -1, deadline);
    buffer_free(&out);
    return error ? error : receive_value(fd, value, deadline);
}

static tutti_status_t exchange(const char *key, const char *given, char *value, double deadline)
{
    const char *host = getenv("MASTER_ADDR");
    const char *port_text = getenv("MASTER_PORT");
    int port = 0;
    ip_t addresses[MAX_ADDRESSES];
    unsigned scope = 0;
    int count = host && port_text && text_to_int(port_text, 1, 65535, &port)
                    ? socket_resolve(host, 0, addresses, MAX_ADDRESSES, &scope)
                    : EAI_NONAME;
    if (count < 0)
        return error_set(TUTTI_ERR_CONFIG, "cannot resolve MASTER_ADDR=%.200s: %s",
                         host ? host : "", gai_strerror(count));
    int error = ECONNREFUSED;
    for (int i = 0; i < count && error && error != ETIMEDOUT; i++) {
        endpoint_t endpoint = endpoint_from_ip(&addresses[i], scope, port);
        int fd = socket_connect(&endpoint);
        error = fd < 0 ? errno : send_requests(fd, key, given, value, deadline);
        socket_close(&fd);
    }
    if (!error)
        return TUTTI_OK;
    error_write_system(error, "cannot use torchrun's store at %.200s:%d", host, port);
    return error == ETIMEDOUT ? TUTTI_ERR_TIMEOUT : TUTTI_ERR_SYSTEM;
}

static tutti_status_t post(const char *key, const char *notice, double deadline)
{
    char echo[NOTICE_BYTES];
    return exchange(key, notice, echo, deadline);
}

static tutti_status_t fetch(const char *key, char *notice, double deadline)
{
    tutti_status_t status = exchange(key, NULL, notice, deadline);
    if (status == TUTTI_ERR_TIMEOUT)
        return error_set(status,
                         "rank 0 never joined; it has not posted its address with torchrun");
    return status;
}

const store_t torch_store = {.may_be_stale = true, .post = post, .fetch = fetch};
