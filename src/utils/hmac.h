/* HMAC-SHA-256 (RFC 2104, FIPS 180-4), with which a rank proves that it knows the job's key, and
 * the random bytes for secrets and nonces. */
#ifndef UTILS_HMAC_H
#define UTILS_HMAC_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    unsigned char bytes[32];
} hmac_t;

hmac_t hmac_sha256(const void *key, size_t key_bytes, const void *message, size_t message_bytes);

/* Takes the same time wherever the two differ. */
bool hmac_equal(const hmac_t *a, const hmac_t *b);

/* From the kernel's generator. Returns false, with errno set, if there is none. */
bool random_bytes(void *buffer, size_t bytes);

#endif
