#include "settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What an env file, or one with Windows' line ends, leaves around a value. */
#define WRAPPING " \t\r\n\"'"

/* In any case, and in any locale: the words have only digits and lower-case letters of ASCII. */
static bool begins_alike(const char *value, const char *word, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (value[i] != word[i] && (word[i] < 'a' || value[i] != word[i] - 'a' + 'A'))
            return false;
    return true;
}

/* Each of the words ends in a space. A variable that is not set counts as the empty word. */
static bool is_one_of(const char *variable, const char *words)
{
    const char *value = getenv(variable);
    value = value ? value + strspn(value, WRAPPING) : "";
    size_t length = strlen(value);
    while (length > 0 && strchr(WRAPPING, value[length - 1]))
        length--;
    for (const char *end; (end = strchr(words, ' ')) != NULL; words = end + 1)
        if ((size_t)(end - words) == length && begins_alike(value, words, length))
            return true;
    return false;
}

static const char *refuse(const char *variable, const char *choices)
{
    static _Thread_local char problem[200];
    snprintf(problem, sizeof(problem), "%s is \"%.80s\", and must be %s", variable,
             getenv(variable), choices);
    return problem;
}

const char *settings_read(settings_t *settings)
{
    settings->exits_on_failure = is_one_of("NCCL_TUTTI_ON_FAILURE", " exit ");
    if (!settings->exits_on_failure && !is_one_of("NCCL_TUTTI_ON_FAILURE", "return "))
        return refuse("NCCL_TUTTI_ON_FAILURE", "exit or return");
    settings->reports = is_one_of("NCCL_TUTTI_REPORT", "1 y yes true on ");
    if (!settings->reports && !is_one_of("NCCL_TUTTI_REPORT", " 0 n no false off "))
        return refuse("NCCL_TUTTI_REPORT", "1 or 0");
    settings->blocking = BLOCKING_UNSET;
    if (is_one_of("NCCL_COMM_BLOCKING", "0 1 "))
        settings->blocking = is_one_of("NCCL_COMM_BLOCKING", "1 ");
    return NULL;
}

bool settings_print_errors(void)
{
    return is_one_of("NCCL_DEBUG", "warn info trace ");
}
