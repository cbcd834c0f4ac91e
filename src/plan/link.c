#include "plan/link.h"

#include <ctype.h>
#include <string.h>

#include "utils/text.h"

#define SPACES " \t\r\n"
#define SEPARATORS SPACES ",;"
#define DIGITS "0123456789."

/* Beyond these, a figure is taken for one whose unit is wrong or missing. */
#define MAX_SECONDS 10.0
#define MIN_BYTES_PER_SECOND 1e4
#define MAX_BYTES_PER_SECOND 1e15
enum { MAX_CAPACITY = 1 << 20, MAX_WORD = 48 };

const char *const link_figure_names[LINK_FIGURES] = {"latency", "bandwidth", "per-message",
                                                     "capacity"};

/* ---- One figure ---- */

/* Returns the unit behind the number, or NULL if there is no number. */
static const char *read_number(const char *text, double *number)
{
    char digits[MAX_WORD];
    size_t length = strspn(text, DIGITS);
    text_format(digits, sizeof(digits), "%.*s", (int)length, text);
    return text_to_seconds(digits, number) ? text + length + strspn(text + length, SPACES) : NULL;
}

static bool read_time(const char *text, double *seconds)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ns", 1e-9},        {"nsec", 1e-9},      {"usec", 1e-6},
                 {"\xc2\xb5s", 1e-6}, {"\xce\xbcs", 1e-6}, /* the micro sign, and mu */};
    double number;
    const char *unit = read_number(text, &number);
    if (!unit)
        return false;
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (text_equals_any_case(unit, units[i].name)) {
            *seconds = number * units[i].seconds;
            return true;
        }
    return (*unit || number == 0) && text_to_seconds(text, seconds);
}

/* Bytes, unless the unit says bits as in Gbit/s, Gb/s and Gbps. A unit like gb/s could mean either,
 * and is refused. */
static bool read_rate(const char *text, double *rate)
{
    static const char prefixes[] = "kmgt";
    const char *unit = read_number(text, rate);
    if (!unit)
        return false;
    const char *prefix = *unit ? strchr(prefixes, text_lower(*unit)) : NULL;
    bool minds_case = *unit != text_lower(*unit);
    if (prefix) {
        bool is_binary = text_lower(*++unit) == 'i';
        unit += is_binary;
        for (const char *power = prefixes; power <= prefix; power++)
            *rate *= is_binary ? 1024 : 1000;
    }
    bool in_bits = text_begins_any_case(unit, "bit");
    if (in_bits || text_begins_any_case(unit, "byte")) {
        unit += in_bits ? 3 : 4;
        unit += text_lower(*unit) == 's';
    } else if (*unit == 'B' || (*unit == 'b' && minds_case)) {
        in_bits = *unit++ == 'b';
    }
    *rate /= in_bits ? 8 : 1;
    return !*unit || text_equals_any_case(unit, "/s") || strcmp(unit, "ps") == 0;
}

/* Returns NULL, or what that figure takes. */
static const char *set_figure(tutti_link_t *link, link_figure_t figure, const char *text)
{
    double value;
    if (figure == LINK_CAPACITY)
        return text_to_int(text, 1, MAX_CAPACITY, &link->capacity)
                   ? NULL
                   : "a whole number of ranks, from 1 up";
    if (figure == LINK_BANDWIDTH) {
        if (!read_rate(text, &value) || value < MIN_BYTES_PER_SECOND ||
            value > MAX_BYTES_PER_SECOND)
            return "a rate of 10 kB/s or more, such as 50G, 12.5GB/s or 100Gbit/s";
        link->per_byte = 1 / value;
        return NULL;
    }
    if (!read_time(text, &value) || value > MAX_SECONDS)
        return "a time of up to 10s with its unit, such as 2us or 800ns";
    *(figure == LINK_LATENCY ? &link->latency : &link->per_message) = value;
    return NULL;
}

/* ---- A line of them ---- */

/* LINK_FIGURES if the word is not a name. */
static link_figure_t figure_named(const char *word, size_t length)
{
    char name[MAX_WORD];
    text_format(name, sizeof(name), "%.*s", (int)length, word);
    for (char *at = name; (at = strchr(at, '_')) != NULL;)
        *at = '-';
    link_figure_t figure = 0;
    while (figure < LINK_FIGURES && !text_equals_any_case(name, link_figure_names[figure]))
        figure++;
    return figure;
}

/* Returns what follows the `=` of a name, or NULL if the text does not begin with one. */
static const char *skip_name(const char *text)
{
    text += strcspn(text, SEPARATORS "=");
    text += strspn(text, SPACES);
    return *text == '=' ? text + 1 + strspn(text + 1, SPACES) : NULL;
}

/* A value runs up to a comma or the next name, so its unit may stand apart. A comma between digits
 * stays in it, and is refused there. */
static size_t value_length(const char *value)
{
    const char *end = value;
    for (const char *word = value; *word && !skip_name(word) && !strchr(",;", *word);) {
        end = word + strcspn(word, SEPARATORS);
        if (end[0] == ',' && isdigit((unsigned char)end[1]))
            end += 1 + strcspn(end + 1, SEPARATORS);
        word = end + strspn(end, SPACES);
    }
    return (size_t)(end - value);
}

bool link_parse(tutti_link_t *link, const char *text, unsigned *given, tutti_reason_t *reason)
{
    *given = 0;
    while (*(text += strspn(text, SEPARATORS))) {
        link_figure_t figure = figure_named(text, strcspn(text, SEPARATORS "="));
        const char *value = skip_name(text);
        if (figure == LINK_FIGURES || !value) {
            text_format(reason->text, sizeof(reason->text),
                        "expected latency=, bandwidth=, per-message= or capacity=, not \"%.*s\"",
                        (int)min_size(strcspn(text, SEPARATORS), MAX_WORD), text);
            return false;
        }
        char word[MAX_WORD];
        size_t length = value_length(value);
        text_format(word, sizeof(word), "%.*s", (int)min_size(length, MAX_WORD), value);
        const char *expected = set_figure(link, figure, length < sizeof(word) ? word : "");
        if (expected || *given >> figure & 1) {
            text_format(reason->text, sizeof(reason->text), "%s takes %s, not \"%s\"",
                        link_figure_names[figure], expected ? expected : "one value", word);
            return false;
        }
        *given |= 1U << figure;
        text = value + length;
    }
    return true;
}

/* Appends a number without an exponent or trailing zeros. */
static void append_figure(char text[LINK_TEXT_BYTES], link_figure_t figure, double value,
                          const char *unit)
{
    text_append(text, LINK_TEXT_BYTES, "%s%s=%.*f", *text ? " " : "", link_figure_names[figure],
                value < 1 ? 5 : 2, value);
    char *end = text + strlen(text);
    while (end[-1] == '0')
        end--;
    end[end[-1] == '.' ? -1 : 0] = '\0';
    text_append(text, LINK_TEXT_BYTES, "%s", unit);
}

void link_format(const tutti_link_t *link, char text[LINK_TEXT_BYTES])
{
    *text = '\0';
    append_figure(text, LINK_LATENCY, link->latency * 1e6, "us");
    append_figure(text, LINK_BANDWIDTH, 1e-9 / link->per_byte, "GB/s");
    append_figure(text, LINK_PER_MESSAGE, link->per_message * 1e6, "us");
    append_figure(text, LINK_CAPACITY, max_int(link->capacity, 1), "");
}
