/* The parsers under libFuzzer. FUZZ_TARGET names one; contrib/check.sh gives each its first inputs.
 */
#ifndef TEST_FUZZ_FUZZ_H
#define TEST_FUZZ_FUZZ_H

#include <stdlib.h>
#include <string.h>

#include "utils/buffer.h"

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

typedef struct {
    const char *data; /* followed by a zero byte */
    size_t bytes;
} input_t;

/* Moves the input's next bytes to `to`, and zeros once it has run out. */
void input_take(input_t *input, void *to, size_t bytes);
int input_byte(input_t *input);
/* The path of a file that holds it, until the next input. */
const char *input_as_file(input_t input);

void fuzz_settings(input_t input);
void fuzz_rules(input_t input);
void fuzz_dumps(input_t input);
void fuzz_results(input_t input);
void fuzz_rendezvous(input_t input);
void fuzz_monitor(input_t input);

#endif
