/* Reads JSON that may be cut off: what came before the cut is kept. */
#ifndef TOOLS_JSON_H
#define TOOLS_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { JSON_MAX_DEPTH = 32 };

typedef struct json {
    const char *key;  /* in an object; else "" */
    const char *text; /* NULL unless it is a string */
    int64_t number;   /* the whole part; true and false are 1 and 0 */
    double real;
    bool is_number, complete;
    struct json *first, *next;
} json_t;

typedef struct {
    json_t *root;
    const char *problem; /* NULL if all is well */
    size_t stopped_at;
    struct json_block *blocks;
} json_document_t;

/* Strings are decoded in place, so `text`, which ends in a zero byte, must outlive the result. */
json_document_t json_parse(char *text, size_t bytes);
void json_free(json_document_t *document);

/* Each takes NULL for an object, and gives NULL, "" or the fallback for what is not there. */
const json_t *json_get(const json_t *object, const char *key);
const char *json_text(const json_t *object, const char *key);
int64_t json_number(const json_t *object, const char *key, int64_t fallback);
const json_t *json_items(const json_t *object, const char *key);
/* Of the items from this one on. */
size_t json_count(const json_t *item);

#endif
