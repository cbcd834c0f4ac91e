#include "tools/diagnose/html.h"

#include <string.h>

#include "utils/text.h"

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

/* U+202A to U+202E and U+2066 to U+2069, which would reorder the page's own words after them. */
static bool is_direction_control(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    return bytes[0] == 0xe2 && ((bytes[1] == 0x80 && bytes[2] >= 0xaa && bytes[2] <= 0xae) ||
                                (bytes[1] == 0x81 && bytes[2] >= 0xa6 && bytes[2] <= 0xa9));
}

void html_text(buffer_t *out, const char *before, const char *text, const char *after)
{
    buffer_print(out, "%s", before);
    for (size_t length; *text; text += max_size(length, 1)) {
        length = text_character_bytes(text);
        if (length == 0 || (text_is_control(text) && *text != '\n') || is_direction_control(text))
            buffer_print(out, REPLACEMENT_CHARACTER);
        else if (strchr("&<>\"'", *text))
            buffer_print(out, "&#%d;", *text);
        else
            buffer_add(out, text, length);
    }
    buffer_print(out, "%s", after);
}

void html_short_text(buffer_t *out, const char *before, const char *text, const char *after)
{
    char part[1025]; /* holds any job's id */
    text_abridge(part, sizeof(part), text);
    html_text(out, before, part, after);
}
