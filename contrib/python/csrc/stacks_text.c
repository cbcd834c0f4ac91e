/* A stack's lines, in a buffer of fixed size. */
#include "stacks_internal.h"

#include <string.h>

static void add_bytes(text_t *text, const char *bytes, size_t count)
{
    size_t room = text->is_full ? 0 : text->capacity - 1 - text->length;
    if (count > room) {
        text->is_full = true;
        for (count = room; count > 0 && (bytes[count] & 0xc0) == 0x80;)
            count--;
    }
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

void text_add(text_t *text, const char *words)
{
    add_bytes(text, words, strlen(words));
}

/* A control character would break the line, or steer a terminal. */
static void add_name(text_t *text, const char *name)
{
    unsigned char *byte = (unsigned char *)text->data + text->length;
    for (text_add(text, name); *byte; byte++)
        if (*byte < ' ' || *byte == 0x7f)
            *byte = '?';
        else if (*byte == 0xc2 && byte[1] < 0xa0)
            *byte = byte[1] = '?';
}

void text_add_number(text_t *text, unsigned long number)
{
    char digits[24];
    size_t first = sizeof(digits);
    do
        digits[--first] = (char)('0' + number % 10);
    while ((number /= 10) > 0);
    add_bytes(text, digits + first, sizeof(digits) - first);
}

void text_add_place(text_t *text, const char *file, int line, const char *function)
{
    add_name(text, file);
    text_add(text, ":");
    text_add_number(text, line > 0 ? (unsigned long)line : 0);
    text_add(text, ": ");
    add_name(text, function);
}

void text_end_line(text_t *text)
{
    text_add(text, "\n");
    char *last = text->is_full ? strrchr(text->data, '\n') : NULL;
    if (!last)
        return;
    last[1] = '\0';
    text->length = (size_t)(last + 1 - text->data);
}
