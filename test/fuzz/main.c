/* The entry point for libFuzzer, which picks the target, and the ways to read an input. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "utils/text.h"

void input_take(input_t *input, void *to, size_t bytes)
{
    size_t taken = min_size(bytes, input->bytes);
    memset(mempcpy(to, input->data, taken), 0, bytes - taken);
    *input = (input_t){input->data + taken, input->bytes - taken};
}

int input_byte(input_t *input)
{
    unsigned char byte;
    input_take(input, &byte, 1);
    return byte;
}

const char *input_as_file(input_t input)
{
    static char path[32];
    static int fd = -1;
    fd = fd < 0 ? memfd_create("input", 0) : fd;
    REQUIRE(ftruncate(fd, 0) == 0 &&
            pwrite(fd, input.data, input.bytes, 0) == (ssize_t)input.bytes);
    text_format(path, sizeof(path), "/proc/self/fd/%d", fd);
    return path;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static const struct {
        const char *name;
        void (*run)(input_t input);
    } targets[] = {{"settings", fuzz_settings},     {"rules", fuzz_rules},
                   {"dumps", fuzz_dumps},           {"results", fuzz_results},
                   {"rendezvous", fuzz_rendezvous}, {"monitor", fuzz_monitor}};
    const char *name = getenv("FUZZ_TARGET");
    size_t target = 0;
    while (!name || strcmp(name, targets[target].name) != 0)
        REQUIRE(++target < COUNT_OF(targets));
    char *copy = calloc(bytes + 1, 1);
    REQUIRE(copy);
    targets[target].run((input_t){bytes ? memcpy(copy, data, bytes) : copy, bytes});
    free(copy);
    return 0;
}
