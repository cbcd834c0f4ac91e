#include "tools/tool.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "tools/output.h"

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

/* The word that getopt_long reads next, which optind does not tell afterwards. */
static const char *next_dashed_word(int argc, char **argv)
{
    for (int i = optind; i < argc; i++)
        if (argv[i][0] == '-' && argv[i][1])
            return argv[i];
    return "";
}

/* The long option whose name is fewest edits from the word's, if at most `most` edits; or NULL. */
static const char *nearest_option(const char *word, const struct option *options, int most)
{
    char name[64];
    word += strspn(word, "-");
    text_format(name, sizeof(name), "%.*s", (int)strcspn(word, "="), word);
    const char *nearest = NULL;
    for (; options->name; options++) {
        int distance = text_distance(name, options->name);
        if (distance <= most && 2 * distance <= (int)strlen(name)) {
            nearest = options->name;
            most = distance - 1;
        }
    }
    return nearest;
}

static _Noreturn void refuse_option(const char *word, const struct option *options)
{
    int length = (int)strcspn(word, "=");
    char meanings[256] = "";
    int count = 0;
    for (const struct option *option = options; option->name && word[1] == '-' && length > 2;
         option++)
        if (strncmp(option->name, word + 2, (size_t)length - 2) == 0)
            text_append(meanings, sizeof(meanings), "%s--%s", count++ ? " or " : "", option->name);
    if (count > 1)
        usage_error("%.*s is ambiguous: it could be %s", length, word, meanings);
    if (count == 1 || strncmp(word, "--help=", strlen("--help=")) == 0)
        usage_error("%s takes no value", count ? meanings : "--help");
    const char *nearest = nearest_option(word, options, 2);
    if (nearest)
        usage_error("unknown option %.*s; the nearest is --%s", length, word, nearest);
    usage_error("unknown option %.*s", length > 2 ? length : (int)strlen(word), word);
}

typedef struct {
    const char *name;
    char *value;
    size_t capacity;
} wanted_setting_t;

static void take_if_wanted(const tutti_setting_report_t *setting, void *arg)
{
    const wanted_setting_t *wanted = arg;
    if (strcmp(setting->name, wanted->name) == 0)
        text_format(wanted->value, wanted->capacity, "%s", setting->value);
}

void setting_in_force(const char *name, char *value, size_t capacity)
{
    if (tutti_inspect_settings(take_if_wanted, &(wanted_setting_t){name, value, capacity}) !=
        TUTTI_OK)
        *value = '\0';
}

bool is_help_option(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "-help") == 0;
}

int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help)
{
    const char *word = next_dashed_word(argc, argv);
    opterr = 0;
    int option = getopt_long(argc, argv, letters, options, NULL);
    if (option == -1)
        return option;
    if (is_help_option(word)) {
        fputs(help, stdout);
        output_exit(EXIT_SUCCESS);
    }
    if (option == ':')
        usage_error("%s needs a value", word);
    /* getopt_long takes -output for -o with the value "utput". */
    if (option == '?' || (word[1] != '-' && nearest_option(word, options, 0)))
        refuse_option(word, options);
    return option;
}

const char *option_path(const char *name)
{
    if (!*optarg)
        usage_error("%s takes a path, not an empty name", name);
    return optarg;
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
