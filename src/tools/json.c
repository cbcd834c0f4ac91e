#include "tools/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "tools/tool.h"

enum { BLOCK_VALUES = 4096 };

typedef struct json_block {
    struct json_block *next;
    size_t used;
    json_t values[BLOCK_VALUES];
} block_t;

typedef struct {
    json_document_t *document;
    char *at, *end;
} parser_t;

static bool stop(const parser_t *parser, const char *problem)
{
    parser->document->problem = parser->at >= parser->end ? "it is cut off" : problem;
    return false;
}

static bool take(parser_t *parser, const char *word)
{
    parser->at += strspn(parser->at, " \t\r\n");
    bool found = strncmp(parser->at, word, strlen(word)) == 0;
    parser->at += found ? strlen(word) : 0;
    return found;
}

static long hex_digits(const char *at)
{
    char digits[5] = "";
    for (int i = 0; i < 4; i++)
        if (!isxdigit((unsigned char)(digits[i] = at[i])))
            return -1;
    return strtol(digits, NULL, 16);
}

/* The parser is past the "\u". */
static bool decode_code_point(parser_t *parser, char **to)
{
    long code = hex_digits(parser->at);
    if (code < 0)
        return false;
    parser->at += 4;
    long low =
        code >> 10 == 0x36 && strncmp(parser->at, "\\u", 2) == 0 ? hex_digits(parser->at + 2) : 0;
    if (low >> 10 == 0x37) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        parser->at += 6;
    }
    code = code == 0 || code >> 11 == 0x1b ? 0xfffd : code;
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *(*to)++ = (char)(code >> 6 * more | (more ? 0xff80 >> more : 0));
    while (more-- > 0)
        *(*to)++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return true;
}

/* The parser is past the opening quote. */
static bool parse_string(parser_t *parser, const char **result)
{
    static const char escapes[] = "\"\\/bfnrt";
    char *start = parser->at;
    char *to = start;
    while (*parser->at != '"') {
        if (!*parser->at)
            return stop(parser, "it holds a zero byte");
        if (*parser->at != '\\') {
            *to++ = *parser->at++;
            continue;
        }
        const char *known = *++parser->at ? strchr(escapes, *parser->at) : NULL;
        bool numbered = *parser->at == 'u';
        parser->at += known || numbered;
        if (known)
            *to++ = "\"\\/\b\f\n\r\t"[known - escapes];
        else if (!numbered || !decode_code_point(parser, &to))
            return stop(parser, "a string has a bad escape");
    }
    parser->at++;
    *to = '\0';
    *result = start;
    return true;
}

static bool parse_number(parser_t *parser, json_t *value)
{
    char *end;
    value->real = strtod(parser->at, NULL);
    value->number = strtoll(parser->at, &end, 10);
    if (end == parser->at)
        return stop(parser, "it is not JSON");
    parser->at = end + strspn(end, ".eE+-0123456789");
    /* At the very end, more digits may have been lost. */
    return (value->is_number = parser->at < parser->end) || stop(parser, NULL);
}

static json_t *new_value(json_document_t *document)
{
    if (!document->blocks || document->blocks->used == BLOCK_VALUES) {
        block_t *block = must_allocate(1, sizeof(*block));
        block->next = document->blocks;
        document->blocks = block;
    }
    json_t *value = &document->blocks->values[document->blocks->used++];
    value->key = "";
    return value;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than JSON_MAX_DEPTH */
static bool parse_value(parser_t *parser, json_t *value, int depth)
{
    bool is_object = take(parser, "{");
    if (!is_object && ((value->number = take(parser, "true")) || take(parser, "false"))) {
        value->real = (double)value->number;
        return value->complete = value->is_number = true;
    }
    if (!is_object && !take(parser, "["))
        return value->complete = take(parser, "\"")
                                     ? parse_string(parser, &value->text)
                                     : take(parser, "null") || parse_number(parser, value);
    if (depth == JSON_MAX_DEPTH)
        return stop(parser, "it nests deeper than the limit of 32 levels");
    for (json_t **last = &value->first; !take(parser, is_object ? "}" : "]");
         last = &(*last)->next) {
        if (value->first && !take(parser, ","))
            return stop(parser, "a comma is missing");
        *last = new_value(parser->document); /* NOLINT(clang-analyzer-core.NullDereference) */
        if (is_object &&
            !(take(parser, "\"") && parse_string(parser, &(*last)->key) && take(parser, ":")))
            return stop(parser, "a name is missing");
        if (!parse_value(parser, *last, depth + 1))
            return false;
    }
    return value->complete = true;
}

json_document_t json_parse(char *text, size_t bytes)
{
    json_document_t document = {0};
    parser_t parser = {&document, text, text + bytes};
    take(&parser, "\xef\xbb\xbf");
    document.root = new_value(&document);
    parse_value(&parser, document.root, 0);
    document.stopped_at = (size_t)(parser.at - text);
    return document;
}

void json_free(json_document_t *document)
{
    while (document->blocks) {
        block_t *block = document->blocks;
        document->blocks = block->next;
        free(block);
    }
}

const json_t *json_get(const json_t *object, const char *key)
{
    const json_t *member = object ? object->first : NULL;
    while (member && strcmp(member->key, key) != 0)
        member = member->next;
    return member;
}

const char *json_text(const json_t *object, const char *key)
{
    const json_t *member = json_get(object, key);
    return member && member->text ? member->text : "";
}

int64_t json_number(const json_t *object, const char *key, int64_t fallback)
{
    const json_t *member = json_get(object, key);
    return member && member->is_number ? member->number : fallback;
}

const json_t *json_items(const json_t *object, const char *key)
{
    const json_t *member = json_get(object, key);
    return member ? member->first : NULL;
}

size_t json_count(const json_t *item)
{
    size_t count = 0;
    for (; item; item = item->next)
        count++;
    return count;
}
