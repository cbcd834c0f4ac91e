/* What the files behind stacks.h share. It comes first in each, as Python.h must. */
#ifndef TUTTI_PYTHON_STACKS_INTERNAL_H
#define TUTTI_PYTHON_STACKS_INTERNAL_H

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* ---- stacks_origins.c ---- */

/* A stack leads with the innermost of its frames that have the highest of these. */
typedef enum { FROM_NOWHERE, FROM_TORCH_OR_TUTTI, FROM_PYTHON, FROM_LIBRARY, FROM_USER } origin_t;

typedef struct {
    origin_t best;
    bool is_in_multiprocessing; /* the last frame */
} search_t;

/* With the GIL, before a search: the modules that it tells apart may be imported at any time. */
void find_folders(void);
/* Takes the frames' files from the innermost outward. Returns whether this one leads so far. */
bool search_takes(search_t *search, const char *file);

/* ---- stacks_text.c ---- */

/* Its data always ends in a zero. Once something has not fitted, nothing more is added. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool is_full;
} text_t;

void text_add(text_t *text, const char *words);
void text_add_number(text_t *text, unsigned long number);
void text_add_place(text_t *text, const char *file, int line, const char *function);
/* A line that has not fitted is taken back, unless it is the only one. */
void text_end_line(text_t *text);

/* ---- stacks_caller.c ---- */

typedef enum { CO_FILENAME, CO_NAME, F_BACK, ATTRIBUTES } attribute_t;

typedef struct {
    const char *utf8;
    PyObject *owner; /* a new reference, or NULL */
} name_t;

/* A file's name that is not UTF-8 has surrogates, each of which becomes '?'. */
name_t frame_name(PyObject *frame, attribute_t attribute);

/* ---- stacks_reader.c ---- */

enum { MAX_FRAMES = 1024, MAX_NAME_CHARACTERS = 1024, MAX_THREADS = 4096, MAX_TRIES = 100 };

typedef struct {
    uintptr_t file, function, line_table; /* objects */
    int first_line, instruction;
} frame_t;

typedef struct {
    int pipe[2];
    int depth;
    frame_t frames[MAX_FRAMES]; /* of one thread, innermost first */
} reader_t;

typedef struct {
    char utf8[4 * MAX_NAME_CHARACTERS + 1];
} string_t;

/* With the GIL, before any of the others. */
bool can_read_python(void);
bool open_reader(reader_t *reader);
void close_reader(const reader_t *reader);
/* Newest first, so the main thread is the last. Returns 0 if a thread has ended under the reader.
 */
int try_listing_threads(const reader_t *reader, uintptr_t *threads);
bool read_thread_id(const reader_t *reader, uintptr_t thread, uintptr_t *id);
void read_frames(reader_t *reader, uintptr_t thread);
int read_line(const reader_t *reader, const frame_t *frame);
/* Returns string->utf8, or "?". */
const char *read_string(const reader_t *reader, uintptr_t address, string_t *string);

#endif
