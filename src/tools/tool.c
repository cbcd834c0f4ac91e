#include "tools/tool.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const char *command_name = "";

PRINTF_LIKE(1, 0) static void complain(const char *format, va_list arguments)
{
    char text[4096];
    vsnprintf(text, sizeof(text), format, arguments);
    fflush(stdout);
    fprintf(stderr, "tutti%s%s: %s\n", *command_name ? " " : "", command_name, text);
}

void usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    fprintf(stderr, "See `tutti %s%s--help`.\n", command_name, *command_name ? " " : "");
    exit(EXIT_USAGE);
}

void fatal(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    exit(EXIT_FAULT);
}

bool refuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    return false;
}

void must(tutti_status_t status)
{
    if (status != TUTTI_OK)
        fatal("%s", tutti_last_error());
}

void *must_allocate(size_t count, size_t size)
{
    void *memory = calloc(max_size(count, 1), size);
    if (!memory)
        fatal("cannot allocate %zu times %zu bytes", count, size);
    return memory;
}

int count_hosts(const tutti_team_t *world)
{
    int hosts = 0;
    for (int rank = 0; rank < tutti_size(world); rank++)
        hosts += tutti_inspect_locality(world, rank)->host_rank == 0;
    return hosts;
}

int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help)
{
    opterr = 0;
    int option = getopt_long(argc, argv, letters, options, NULL);
    if (option != '?' && option != ':')
        return option;
    if (strcmp(argv[optind - 1], "--help") == 0 || optopt == 'h') {
        fputs(help, stdout);
        exit(EXIT_SUCCESS);
    }
    usage_error(option == ':' ? "%s needs a value" : "unknown option %s", argv[optind - 1]);
}

int option_int(const char *name, long least, long most)
{
    int value;
    if (!text_to_int(optarg, least, most, &value))
        usage_error("%s takes a whole number from %ld to %ld, not \"%s\"", name, least, most,
                    optarg);
    return value;
}

size_t option_bytes(const char *name)
{
    size_t bytes;
    if (!text_to_bytes(optarg, &bytes))
        usage_error("%s takes a size such as 8, 4K or 128M, not \"%s\"", name, optarg);
    return bytes;
}

double option_seconds(const char *name)
{
    double seconds;
    if (!text_to_seconds(optarg, &seconds))
        usage_error("%s takes a time such as 5s or 200ms, not \"%s\"", name, optarg);
    return seconds;
}

tutti_memory_t option_memory(const char *name)
{
    if (strcasecmp(optarg, "host") == 0)
        return TUTTI_MEMORY_HOST;
    if (strcasecmp(optarg, "cuda") != 0)
        usage_error("%s takes host or cuda, not \"%s\"", name, optarg);
    return TUTTI_MEMORY_CUDA;
}

void print_buffer(buffer_t *buffer)
{
    if (buffer->failed)
        fatal("out of memory");
    if (buffer->bytes)
        fwrite(buffer->data, 1, buffer->bytes, stdout);
    buffer_free(buffer);
}
