#include "utils/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Characters ---- */

char text_lower(char character)
{
    return (char)(character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character);
}

bool text_is_space(char character)
{
    return character == ' ' || (character >= '\t' && character <= '\r');
}

static bool is_digit(char character)
{
    return character >= '0' && character <= '9';
}

bool text_begins_any_case(const char *text, const char *word)
{
    for (; *word; text++, word++)
        if (text_lower(*text) != text_lower(*word))
            return false;
    return true;
}

bool text_equals_any_case(const char *text, const char *word)
{
    return strlen(text) == strlen(word) && text_begins_any_case(text, word);
}

size_t text_character_bytes(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    static const unsigned least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*bytes < 0x80)
        return 1;
    size_t length = (size_t)__builtin_clz(~((unsigned)*bytes << 24));
    if (length < 2 || length > 4)
        return 0;
    unsigned code = *bytes & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    return code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length
                                                                                         : 0;
}

bool text_is_control(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    return *bytes < ' ' || *bytes == 0x7f || (*bytes == 0xc2 && (bytes[1] & 0xe0) == 0x80);
}

void text_make_printable(char *text)
{
    for (; *text; text += text_character_bytes(text))
        if (text_character_bytes(text) == 0 || (*text != '\n' && text_is_control(text)))
            *text = '?';
}

/* The length of the first `length` bytes without a last character of which they hold only a part.
 */
static size_t whole_characters(const char *text, size_t length)
{
    static const unsigned char longer_from[] = {0xc0, 0xe0, 0xf0};
    for (size_t held = 1; held <= min_size(length, COUNT_OF(longer_from)); held++) {
        unsigned char byte = (unsigned char)text[length - held];
        if ((byte & 0xc0) != 0x80)
            return byte >= longer_from[held - 1] ? length - held : length;
    }
    return length;
}

void text_abridge(char *buffer, size_t capacity, const char *text)
{
    static const char mark[] = "...";
    size_t length = strnlen(text, capacity);
    if (length < capacity)
        memcpy(buffer, text, length + 1);
    else
        memcpy(mempcpy(buffer, text, whole_characters(text, capacity - sizeof(mark))), mark,
               sizeof(mark));
}

/* ---- Reading ---- */

typedef struct {
    const char *names; /* each followed by a space */
    double factor;
} unit_t;

static bool is_one_of(const char *word, const char *names)
{
    size_t length = strlen(word);
    for (const char *name = names; *name; name = strchr(name, ' ') + 1)
        if (strcspn(name, " ") == length && text_begins_any_case(name, word))
            return true;
    return false;
}

/* strtod would take the decimal mark from the program's locale, and accept "nan" and "0x1p3". */
static bool read_quantity(const char *text, const unit_t *units, size_t unit_count,
                          long double *value)
{
    long double digits = 0;
    long double divisor = 1;
    size_t seen = 0;
    for (; is_digit(*text); text++, seen++)
        digits = digits * 10 + (*text - '0');
    if (*text == '.')
        for (text++; is_digit(*text); text++, seen++) {
            digits = digits * 10 + (*text - '0');
            divisor *= 10;
        }
    if (seen == 0 || seen > 30)
        return false;
    text += strspn(text, " \t");
    for (size_t i = 0; i < unit_count; i++)
        if (is_one_of(text, units[i].names)) {
            *value = digits * units[i].factor / divisor;
            return true;
        }
    return false;
}

bool text_to_int(const char *text, long least, long most, int *value)
{
    char *end;
    errno = 0;
    long number = strtol(text, &end, 10);
    if (errno || end == text || *end || number < least || number > most)
        return false;
    *value = (int)number;
    return true;
}

bool text_to_bool(const char *text, bool *value)
{
    *value = is_one_of(text, "y yes on true 1 ");
    return *value || is_one_of(text, "n no off false 0 ");
}

bool text_to_bytes(const char *text, size_t *bytes)
{
    static const unit_t units[] = {{" b byte bytes ", 1},
                                   {"k kb kib ", 0x1p10},
                                   {"m mb mib ", 0x1p20},
                                   {"g gb gib ", 0x1p30},
                                   {"t tb tib ", 0x1p40}};
    long double value;
    if (!read_quantity(text, units, COUNT_OF(units), &value) || value >= 0x1p63L)
        return false;
    *bytes = (size_t)value;
    return true;
}

bool text_to_seconds(const char *text, double *seconds)
{
    static const unit_t units[] = {{" s sec secs second seconds ", 1},
                                   {"us ", 1e-6},
                                   {"ms msec ", 1e-3},
                                   {"m min mins minute minutes ", 60},
                                   {"h hr hour hours ", 3600},
                                   {"d day days ", 86400}};
    long double value;
    if (!read_quantity(text, units, COUNT_OF(units), &value))
        return false;
    *seconds = (double)value;
    return true;
}

char *text_trim(char *text)
{
    while (text_is_space(*text))
        text++;
    size_t length = strlen(text);
    while (length > 0 && text_is_space(text[length - 1]))
        text[--length] = '\0';
    return text;
}

int text_distance(const char *a, const char *b)
{
    enum { LONGEST = 63 };
    int row[LONGEST + 1];
    int length = (int)strnlen(b, LONGEST);
    for (int j = 0; j <= LONGEST; j++)
        row[j] = j;
    for (int i = 0; a[i] && i < LONGEST; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int replace = diagonal + (text_lower(a[i]) != text_lower(b[j - 1]));
            diagonal = row[j];
            row[j] = min_int(replace, min_int(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* ---- Writing ---- */

/* The C library has that locale ready, so this allocates nothing. */
locale_t text_enter_c_locale(void)
{
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

void text_leave_c_locale(locale_t own)
{
    locale_t borrowed = uselocale(own);
    if (borrowed != own)
        freelocale(borrowed);
}

size_t text_vformat(char *buffer, size_t capacity, const char *format, va_list arguments)
{
    locale_t own = text_enter_c_locale();
    size_t length = (size_t)max_int(vsnprintf(buffer, capacity, format, arguments), 0);
    text_leave_c_locale(own);
    if (length >= capacity && capacity > 0)
        buffer[whole_characters(buffer, capacity - 1)] = '\0';
    return length;
}

void text_format(char *buffer, size_t capacity, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_vformat(buffer, capacity, format, arguments);
    va_end(arguments);
}

void text_append(char *buffer, size_t capacity, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(buffer + used, capacity - used, format, arguments);
    va_end(arguments);
}

bool text_next_name(const char **list, char *name, size_t capacity)
{
    *list += strspn(*list, ", ");
    size_t length = strcspn(*list, ", ");
    text_format(name, capacity, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

bool text_lists(const char *list, const char *name)
{
    for (char listed[128]; text_next_name(&list, listed, sizeof(listed));)
        if (strcmp(listed, name) == 0)
            return true;
    return false;
}

void text_add_name(char *list, size_t capacity, const char *name)
{
    if (!text_lists(list, name))
        text_append(list, capacity, "%s%s", *list ? "," : "", name);
}

void text_append_ranks(char *buffer, size_t capacity, const bool *chosen, int size)
{
    enum { MAX_RUNS = 12 };
    int left = 0;
    for (int rank = 0; rank < size; rank++)
        left += chosen[rank];
    text_append(buffer, capacity, left == 1 ? "rank" : "ranks");
    for (int rank = 0, runs = 0; rank < size && runs < MAX_RUNS; rank++) {
        if (!chosen[rank])
            continue;
        int first = rank;
        while (rank + 1 < size && chosen[rank + 1])
            rank++;
        text_append(buffer, capacity, "%s %d", runs++ ? "," : "", first);
        if (rank > first)
            text_append(buffer, capacity, "-%d", rank);
        left -= rank - first + 1;
    }
    if (left)
        text_append(buffer, capacity, " and %d more", left);
}

const char *text_errno(int error)
{
    static _Thread_local char buffer[128];
    locale_t own = text_enter_c_locale();
    const char *text = strerror_r(error, buffer, sizeof(buffer));
    text_leave_c_locale(own);
    return text;
}
