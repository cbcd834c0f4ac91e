#include "utils/hmac.h"

#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/random.h>

enum { BLOCK = 64 };

typedef struct {
    uint32_t state[8];
    unsigned char block[BLOCK];
    uint64_t bytes;
} sha256_t;

/* The fractional bits of the square roots of the first 8 primes, and the cube roots of 64. */
static const sha256_t initial = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                           0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void compress(sha256_t *hash)
{
    uint32_t schedule[64];
    for (size_t i = 0; i < 16; i++) {
        const unsigned char *b = &hash->block[4 * i];
        schedule[i] = (uint32_t)b[0] << 24 | (uint32_t)b[1] << 16 | (uint32_t)b[2] << 8 | b[3];
    }
    for (int i = 16; i < 64; i++) {
        uint32_t far = schedule[i - 15];
        uint32_t near = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                      schedule[i - 7] + (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    uint32_t v[8];
    memcpy(v, hash->state, sizeof(v));
    for (int i = 0; i < 64; i++) {
        uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
        uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
        uint32_t sum = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) + choice +
                       round_constants[i] + schedule[i];
        uint32_t first = sum + (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) + majority;
        for (int j = 7; j > 0; j--)
            v[j] = v[j - 1];
        v[4] += sum;
        v[0] = first;
    }
    for (int i = 0; i < 8; i++)
        hash->state[i] += v[i];
}

static void absorb_byte(sha256_t *hash, unsigned char byte)
{
    hash->block[hash->bytes++ % BLOCK] = byte;
    if (hash->bytes % BLOCK == 0)
        compress(hash);
}

/* The digest of the padded key with every byte XORed with `mask`, if given, and then the data. */
static hmac_t digest(const unsigned char *key, unsigned char mask, const void *data, size_t bytes)
{
    sha256_t hash = initial;
    for (int i = 0; key && i < BLOCK; i++)
        absorb_byte(&hash, key[i] ^ mask);
    for (size_t i = 0; i < bytes; i++)
        absorb_byte(&hash, ((const unsigned char *)data)[i]);
    uint64_t bits = hash.bytes * 8;
    absorb_byte(&hash, 0x80);
    while (hash.bytes % BLOCK != BLOCK - 8)
        absorb_byte(&hash, 0);
    for (int shift = 56; shift >= 0; shift -= 8)
        absorb_byte(&hash, (unsigned char)(bits >> shift));
    hmac_t result;
    for (int i = 0; i < 32; i++)
        result.bytes[i] = (unsigned char)(hash.state[i / 4] >> (24 - 8 * (i % 4)));
    return result;
}

hmac_t hmac_sha256(const void *key, size_t key_bytes, const void *message, size_t message_bytes)
{
    unsigned char padded[BLOCK] = {0};
    if (key_bytes > BLOCK) {
        hmac_t shorter = digest(NULL, 0, key, key_bytes);
        memcpy(padded, &shorter, sizeof(shorter));
    } else {
        memcpy(padded, key, key_bytes);
    }
    hmac_t inner = digest(padded, 0x36, message, message_bytes);
    return digest(padded, 0x5c, &inner, sizeof(inner));
}

bool hmac_equal(const hmac_t *a, const hmac_t *b)
{
    volatile unsigned difference = 0;
    for (size_t i = 0; i < sizeof(a->bytes); i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}

bool random_bytes(void *buffer, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got = getrandom((char *)buffer + done, bytes - done, 0);
        if (got < 0 && errno != EINTR)
            return false;
        done += got < 0 ? 0 : (size_t)got;
    }
    return true;
}
