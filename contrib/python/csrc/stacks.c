/* The caller's stack comes from Python's own functions. The present stack cannot, since those need
 * the GIL, which the stuck thread may hold. So the stack writer reads the interpreter's memory as a
 * debugger would. It takes no lock, writes nothing and has the kernel do each read, so a frame that
 * is freed meanwhile, or an interpreter that shuts down, costs only another try. */
#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>

#include "stacks.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* ---- Whose a file is ---- */

/* A stack leads with the innermost of its frames that have the highest of these. */
typedef enum { FROM_NOWHERE, FROM_TORCH_OR_TUTTI, FROM_PYTHON, FROM_LIBRARY, FROM_USER } origin_t;

/* A folder is written once, with the GIL, and its length then publishes it to the stack writer. */
static struct {
    const char *module;
    origin_t origin;
    _Atomic size_t length;
    char path[PATH_MAX];
} folders[] = {{.module = "torch", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "torch_tutti", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "tutti", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "os", .origin = FROM_PYTHON}};

/* Any of the modules may be imported at any time. */
static void find_folders(void)
{
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        if (folders[i].length > 0)
            continue;
        PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), folders[i].module);
        PyObject *file = module ? PyModule_GetFilenameObject(module) : NULL;
        const char *path = file ? PyUnicode_AsUTF8AndSize(file, NULL) : NULL;
        const char *slash = path ? strrchr(path, '/') : NULL;
        if (slash && slash - path < PATH_MAX) {
            memcpy(folders[i].path, path, (size_t)(slash + 1 - path));
            folders[i].length = (size_t)(slash + 1 - path);
        }
        Py_XDECREF(file);
        PyErr_Clear();
    }
}

static bool begins_with(const char *text, const char *beginning)
{
    return strncmp(text, beginning, strlen(beginning)) == 0;
}

static origin_t origin_of_folder(const char *file)
{
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        size_t length = folders[i].length;
        if (length > 0 && strncmp(file, folders[i].path, length) == 0)
            return folders[i].origin;
    }
    return FROM_USER;
}

/* The script that pip writes for an installed program, such as bin/accelerate. */
static bool is_entry_point(const char *file)
{
    const char *name = strrchr(file, '/');
    return name && name - file >= 4 && begins_with(name - 4, "/bin") && !strstr(name, ".py");
}

typedef struct {
    origin_t best;
    bool is_in_multiprocessing; /* the last frame */
} search_t;

static origin_t origin_of(const search_t *search, const char *file)
{
    origin_t folder = origin_of_folder(file);
    if (folder == FROM_TORCH_OR_TUTTI || begins_with(file, "<eval_with_key>") ||
        strstr(file, "/torchinductor_"))
        return FROM_TORCH_OR_TUTTI; /* the last two are what torch.fx and torch.compile generate */
    if (strstr(file, "/site-packages/") || strstr(file, "/dist-packages/"))
        return FROM_LIBRARY;
    /* multiprocessing starts its children with `python -c`. */
    if (begins_with(file, "<frozen ") || is_entry_point(file) ||
        (search->is_in_multiprocessing && strcmp(file, "<string>") == 0))
        return FROM_PYTHON;
    return folder;
}

/* Takes the frames' files from the innermost outward. Returns whether this one leads so far. */
static bool search_takes(search_t *search, const char *file)
{
    origin_t origin = origin_of(search, file);
    search->is_in_multiprocessing = origin == FROM_PYTHON && strstr(file, "/multiprocessing/");
    if (origin <= search->best)
        return false;
    search->best = origin;
    return true;
}

/* ---- Lines of text ---- */

/* Its data always ends in a zero. Once something has not fitted, nothing more is added. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool is_full;
} text_t;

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

static void add(text_t *text, const char *words)
{
    add_bytes(text, words, strlen(words));
}

/* A control character would break the line, or steer a terminal. */
static void add_name(text_t *text, const char *name)
{
    unsigned char *byte = (unsigned char *)text->data + text->length;
    for (add(text, name); *byte; byte++)
        if (*byte < ' ' || *byte == 0x7f)
            *byte = '?';
        else if (*byte == 0xc2 && byte[1] < 0xa0)
            *byte = byte[1] = '?';
}

static void add_number(text_t *text, unsigned long number)
{
    char digits[24];
    size_t first = sizeof(digits);
    do
        digits[--first] = (char)('0' + number % 10);
    while ((number /= 10) > 0);
    add_bytes(text, digits + first, sizeof(digits) - first);
}

static void add_place(text_t *text, const char *file, int line, const char *function)
{
    add_name(text, file);
    add(text, ":");
    add_number(text, line > 0 ? (unsigned long)line : 0);
    add(text, ": ");
    add_name(text, function);
}

/* A line that has not fitted is taken back, unless it is the only one. */
static void end_line(text_t *text)
{
    add(text, "\n");
    char *last = text->is_full ? strrchr(text->data, '\n') : NULL;
    if (!last)
        return;
    last[1] = '\0';
    text->length = (size_t)(last + 1 - text->data);
}

/* ---- The caller's stack ---- */

typedef enum { CO_FILENAME, CO_NAME, F_BACK, ATTRIBUTES } attribute_t;

/* A new reference, or NULL for None and for a failure. */
static PyObject *attribute_of(PyObject *object, attribute_t attribute)
{
    static const char *const spellings[ATTRIBUTES] = {"co_filename", "co_name", "f_back"};
    static PyObject *names[ATTRIBUTES];
    if (!names[attribute])
        names[attribute] = PyUnicode_InternFromString(spellings[attribute]);
    PyObject *value = names[attribute] ? PyObject_GetAttr(object, names[attribute]) : NULL;
    if (!value)
        PyErr_Clear();
    if (value != Py_None)
        return value;
    Py_DECREF(value);
    return NULL;
}

typedef struct {
    const char *utf8;
    PyObject *owner; /* a new reference, or NULL */
} name_t;

/* A file's name that is not UTF-8 has surrogates, each of which becomes '?'. */
static name_t name_of(PyObject *frame, attribute_t attribute)
{
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *string = attribute_of(code, attribute);
    Py_DECREF(code);
    const char *utf8 = string ? PyUnicode_AsUTF8AndSize(string, NULL) : "?";
    if (utf8)
        return (name_t){utf8, string};
    PyErr_Clear();
    PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", "replace");
    Py_DECREF(string);
    PyErr_Clear();
    return (name_t){bytes ? PyBytes_AsString(bytes) : "?", bytes};
}

/* Gives up the reference to the frame for one to its caller's. */
static PyObject *step_outward(PyObject *frame)
{
    PyObject *caller = attribute_of(frame, F_BACK);
    Py_DECREF(frame);
    return caller;
}

/* Returns a new reference. `innermost` may be NULL, and so is the result then. */
static PyObject *find_leading_frame(PyObject *innermost, search_t *search)
{
    PyObject *leader = NULL;
    PyObject *frame = Py_XNewRef(innermost);
    for (; frame; frame = step_outward(frame)) {
        name_t file = name_of(frame, CO_FILENAME);
        if (search_takes(search, file.utf8)) {
            Py_XDECREF(leader);
            leader = Py_NewRef(frame);
        }
        Py_XDECREF(file.owner);
        if (search->best == FROM_USER)
            break;
    }
    Py_XDECREF(frame);
    return leader;
}

/* The innermost frame of the one thread that waits for autograd, as a new reference, or NULL. */
static PyObject *find_backward_pass(void)
{
    PyObject *list_frames = PySys_GetObject("_current_frames");
    PyObject *frames = list_frames ? PyObject_CallNoArgs(list_frames) : NULL;
    PyObject *found = NULL;
    PyObject *frame;
    int count = 0;
    for (Py_ssize_t at = 0; frames && PyDict_Next(frames, &at, NULL, &frame);) {
        name_t function = name_of(frame, CO_NAME);
        if (strcmp(function.utf8, "_engine_run_backward") == 0 && count++ == 0)
            found = frame;
        Py_XDECREF(function.owner);
    }
    found = count == 1 ? Py_NewRef(found) : NULL;
    Py_XDECREF(frames);
    return found;
}

/* Autograd runs a device's part of a backward pass in a thread of its own, which has at most
 * PyTorch's hooks on its stack. The user's line is then that of the thread that waits for it. */
static PyObject *find_callers_line(void)
{
    search_t search = {0};
    PyObject *leader = find_leading_frame((PyObject *)PyEval_GetFrame(), &search);
    PyObject *waiter = search.best <= FROM_TORCH_OR_TUTTI ? find_backward_pass() : NULL;
    if (!waiter)
        return leader;
    Py_XDECREF(leader);
    leader = find_leading_frame(waiter, &(search_t){0});
    Py_DECREF(waiter);
    return leader;
}

size_t tutti_python_caller_stack(char *data, size_t capacity)
{
    if (capacity == 0)
        return 0;
    text_t text = {.data = data, .capacity = capacity};
    *data = '\0';
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    find_folders();
    PyObject *frame = find_callers_line();
    for (; frame && !text.is_full; frame = step_outward(frame)) {
        name_t file = name_of(frame, CO_FILENAME);
        name_t function = name_of(frame, CO_NAME);
        add_place(&text, file.utf8, PyFrame_GetLineNumber((PyFrameObject *)frame), function.utf8);
        end_line(&text);
        Py_XDECREF(file.owner);
        Py_XDECREF(function.owner);
    }
    Py_XDECREF(frame);
    PyErr_Restore(type, value, traceback);
    return text.length;
}

/* ---- The interpreter's memory ---- */

/* Offsets in 64-bit CPython, which keeps them for all releases of a minor version. */
typedef struct {
    unsigned long minor_version;
    /* PyThreadState. Before 3.13 `frame` leads to a _PyCFrame, which has the frame at `in_cframe`.
     */
    int thread_id, frame, in_cframe;
    int code, previous, instruction, owner;    /* _PyInterpreterFrame */
    int first_line, first_traceable, bytecode; /* PyCodeObject */
    int ascii_characters, other_characters;    /* PyUnicodeObject */
} layout_t;

static const layout_t layouts[] = {{11, 160, 56, 8, 32, 48, 56, 69, 72, 168, 184, 48, 72},
                                   {12, 144, 56, 0, 0, 8, 56, 70, 68, 176, 192, 40, 56},
                                   {13, 160, 72, -1, 0, 8, 56, 70, 68, 184, 200, 40, 56},
                                   {14, 160, 72, -1, 0, 8, 56, 74, 68, 192, 208, 40, 56}};

/* What is the same in all of those. */
enum { THREAD_NEXT = 8, OBJECT_TYPE = 8, OBJECT_LENGTH = 16, BYTES_DATA = 32, STRING_STATE = 32 };
enum { CODE_FILE = 112, CODE_NAME = 120, CODE_LINES = 136, LONGEST_HEAD = 256 };
enum { STRING_IS_COMPACT = 0x20, STRING_IS_ASCII = 0x40, REFERENCE_TAG = 1 };
enum { OWNED_BY_GENERATOR = 1, FIRST_OWNED_BY_C = 3 };

/* Set once, with the GIL, before any stack writer runs. Both functions only load a pointer. */
static struct {
    const layout_t *layout;
    uintptr_t code_type;
    void *(*main_interpreter)(void);
    void *(*newest_thread)(void *interpreter);
} python;

enum { MAX_FRAMES = 1024, MAX_NAME_CHARACTERS = 1024, MAX_TRIES = 100 };

typedef struct {
    uintptr_t file, function, line_table; /* objects */
    int first_line, instruction;
} frame_t;

typedef struct {
    int pipe[2];
    int depth;
    frame_t frames[MAX_FRAMES]; /* of one thread, innermost first */
} reader_t;

/* Up to PIPE_BUF bytes. A write from a bad address fails where a load would crash, and no sandbox
 * refuses it, as some do process_vm_readv. */
static bool peek(const reader_t *reader, uintptr_t address, void *data, size_t bytes)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): only the kernel follows it */
    ssize_t written = write(reader->pipe[1], (const void *)address, bytes);
    return written > 0 && read(reader->pipe[0], data, (size_t)written) == (ssize_t)bytes;
}

static bool peek_word(const reader_t *reader, uintptr_t address, uintptr_t *word)
{
    return peek(reader, address, word, sizeof(*word));
}

static uintptr_t word_at(const unsigned char *head, int offset)
{
    uintptr_t word;
    memcpy(&word, head + offset, sizeof(word));
    return word;
}

static int int_at(const unsigned char *head, int offset)
{
    int number;
    memcpy(&number, head + offset, sizeof(number));
    return number;
}

/* Adds a Python frame, unless it has yet to begin. False if it is none. */
static bool read_frame(reader_t *reader, const unsigned char *head)
{
    const layout_t *layout = python.layout;
    uintptr_t address = word_at(head, layout->code) & ~(uintptr_t)REFERENCE_TAG;
    unsigned char code[LONGEST_HEAD];
    if (!peek(reader, address, code, (size_t)layout->bytecode) ||
        word_at(code, OBJECT_TYPE) != python.code_type)
        return false;
    intptr_t instruction =
        (intptr_t)(word_at(head, layout->instruction) - address - layout->bytecode) / 2;
    if (instruction < -1 || instruction >= (intptr_t)word_at(code, OBJECT_LENGTH))
        return false;
    if (instruction >= int_at(code, layout->first_traceable))
        reader->frames[reader->depth++] =
            (frame_t){word_at(code, CODE_FILE), word_at(code, CODE_NAME), word_at(code, CODE_LINES),
                      int_at(code, layout->first_line), (int)instruction};
    return true;
}

/* False if the thread has moved under the reader. A generator that has just yielded has no caller.
 */
static bool try_reading_frames(reader_t *reader, uintptr_t thread)
{
    const layout_t *layout = python.layout;
    uintptr_t frame;
    reader->depth = 0;
    if (!peek_word(reader, thread + layout->frame, &frame) ||
        (layout->in_cframe >= 0 && !peek_word(reader, frame + layout->in_cframe, &frame)))
        return false;
    unsigned char head[LONGEST_HEAD] = {0};
    for (int count = 0; frame && count < MAX_FRAMES; count++) {
        if (!peek(reader, frame, head, (size_t)layout->owner + 1) ||
            (head[layout->owner] < FIRST_OWNED_BY_C && !read_frame(reader, head)))
            return false;
        frame = word_at(head, layout->previous);
    }
    return frame || head[layout->owner] != OWNED_BY_GENERATOR;
}

static void read_frames(reader_t *reader, uintptr_t thread)
{
    for (int tries = 0; tries < MAX_TRIES; tries++)
        if (try_reading_frames(reader, thread))
            return;
    reader->depth = 0;
}

/* An entry of the table begins with the only byte that has its top bit set, which gives its form
 * and how many instructions it covers. InternalDocs/code_objects.md in CPython has the forms. */
static int read_line(const reader_t *reader, const frame_t *frame)
{
    enum { SAME_LINE = 10, TWO_LINES_ON = 12, NO_COLUMNS = 13, LONG_FORM = 14 };
    unsigned char bytes[1024];
    uintptr_t length = 0;
    unsigned line = (unsigned)frame->first_line;
    unsigned step = 0; /* a signed varint, which is being read while `shift` is not negative */
    int shift = -1;
    long covered = 0;
    peek_word(reader, frame->line_table + OBJECT_LENGTH, &length);
    for (uintptr_t at = 0; at < length; at++) {
        size_t count = length - at < sizeof(bytes) ? length - at : sizeof(bytes);
        if (at % sizeof(bytes) == 0 &&
            !peek(reader, frame->line_table + BYTES_DATA + at, bytes, count))
            return 0;
        unsigned byte = bytes[at % sizeof(bytes)];
        if (byte & 0x80) {
            if (covered > frame->instruction)
                break;
            unsigned form = byte >> 3 & 15;
            covered += (byte & 7) + 1;
            line += form >= SAME_LINE && form <= TWO_LINES_ON ? form - SAME_LINE : 0;
            shift = form == NO_COLUMNS || form == LONG_FORM ? 0 : -1;
            step = 0;
        } else if (shift >= 0 && shift < 32) {
            step |= (byte & 63) << shift;
            shift = byte & 64 ? shift + 6 : -1;
            if (shift < 0)
                line += step & 1 ? -(step >> 1) : step >> 1;
        }
    }
    return (int)line;
}

static char *put_utf8(char *out, uint32_t character)
{
    if (character == 0 || character > 0x10ffff || (character >= 0xd800 && character <= 0xdfff))
        character = '?';
    static const unsigned char marks[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    *out++ = (char)(marks[more] | character >> 6 * more);
    while (more-- > 0)
        *out++ = (char)(0x80 | (character >> 6 * more & 63));
    return out;
}

typedef struct {
    char utf8[4 * MAX_NAME_CHARACTERS + 1];
} string_t;

/* Returns string->utf8, or "?". */
static const char *read_string(const reader_t *reader, uintptr_t address, string_t *string)
{
    unsigned char head[STRING_STATE + sizeof(int)];
    if (!peek(reader, address, head, sizeof(head)))
        return "?";
    int state = int_at(head, STRING_STATE);
    size_t width = state >> 2 & 7;
    size_t length = word_at(head, OBJECT_LENGTH);
    length = length < MAX_NAME_CHARACTERS ? length : MAX_NAME_CHARACTERS;
    bool is_compact = state & STRING_IS_COMPACT;
    address += is_compact && (state & STRING_IS_ASCII) ? python.layout->ascii_characters
                                                       : python.layout->other_characters;
    union {
        uint8_t narrow[MAX_NAME_CHARACTERS];
        uint16_t middle[MAX_NAME_CHARACTERS];
        uint32_t wide[MAX_NAME_CHARACTERS];
    } characters;
    if ((width != 1 && width != 2 && width != 4) ||
        (!is_compact && !peek_word(reader, address, &address)) ||
        !peek(reader, address, &characters, length * width))
        return "?";
    char *out = string->utf8;
    for (size_t i = 0; i < length; i++)
        if (width == 4)
            out = put_utf8(out, characters.wide[i]);
        else
            out = put_utf8(out, width == 2 ? characters.middle[i] : characters.narrow[i]);
    *out = '\0';
    return string->utf8;
}

static bool open_reader(reader_t *reader)
{
    return pipe2(reader->pipe, O_CLOEXEC | O_NONBLOCK) == 0;
}

static void close_reader(const reader_t *reader)
{
    close(reader->pipe[0]);
    close(reader->pipe[1]);
}

/* ---- The present stack ---- */

/* How many frames to show: from the user's line outward, and within it. */
enum { MAIN_FRAMES = 40, INNER_FRAMES = 20, OTHER_FRAMES = 3, MAX_THREADS = 4096 };

static void add_frame(text_t *text, const reader_t *reader, int index, bool has_folder)
{
    const frame_t *frame = &reader->frames[index];
    string_t file, function;
    const char *path = read_string(reader, frame->file, &file);
    const char *slash = has_folder ? NULL : strrchr(path, '/');
    add_place(text, slash ? slash + 1 : path, read_line(reader, frame),
              read_string(reader, frame->function, &function));
}

/* The first line also tells where that call has got to. Returns the index of its frame. */
static int add_thread(text_t *text, const reader_t *reader, int most)
{
    search_t search = {0};
    string_t file;
    int leader = 0;
    for (int i = 0; i < reader->depth && search.best < FROM_USER; i++)
        if (search_takes(&search, read_string(reader, reader->frames[i].file, &file)))
            leader = i;
    for (int i = leader; i < reader->depth && i < leader + most; i++) {
        add_frame(text, reader, i, true);
        if (i == leader && leader > 0) {
            add(text, " (in ");
            add_frame(text, reader, 0, false);
            add(text, ")");
        }
        end_line(text);
    }
    return leader;
}

static void add_main_thread(text_t *text, reader_t *reader, uintptr_t thread)
{
    read_frames(reader, thread);
    if (reader->depth == 0)
        add(text, "no Python code\n");
    int leader = add_thread(text, reader, MAIN_FRAMES);
    if (leader > 0)
        add(text, "\nwithin that line:\n");
    for (int i = 0; i < leader && i < INNER_FRAMES; i++) {
        add_frame(text, reader, i, true);
        end_line(text);
    }
}

static void add_other_thread(text_t *text, reader_t *reader, uintptr_t thread)
{
    uintptr_t id;
    read_frames(reader, thread);
    if (reader->depth == 0 || !peek_word(reader, thread + python.layout->thread_id, &id))
        return;
    add(text, "\nthread ");
    add_number(text, id);
    add(text, ":");
    end_line(text);
    add_thread(text, reader, OTHER_FRAMES);
}

/* Newest first, so the main thread is the last. Returns 0 if a thread has ended under the reader.
 */
static int try_listing_threads(const reader_t *reader, uintptr_t *threads)
{
    void *interpreter = python.main_interpreter();
    uintptr_t thread = interpreter ? (uintptr_t)python.newest_thread(interpreter) : 0;
    int count = 0;
    while (thread && count < MAX_THREADS) {
        threads[count++] = thread;
        if (!peek_word(reader, thread + THREAD_NEXT, &thread))
            return 0;
    }
    return thread ? 0 : count;
}

static void write_present_stack(char *data, size_t capacity, void *arg)
{
    (void)arg;
    text_t text = {.data = data, .capacity = capacity};
    reader_t reader;
    if (!open_reader(&reader))
        return;
    uintptr_t threads[MAX_THREADS];
    int count = 0;
    for (int tries = 0; tries < MAX_TRIES && count == 0; tries++)
        count = try_listing_threads(&reader, threads);
    if (count > 0)
        add_main_thread(&text, &reader, threads[--count]);
    while (count > 0 && !text.is_full)
        add_other_thread(&text, &reader, threads[--count]);
    close_reader(&reader);
}

/* Whether the reader sees this thread's frame as Python does, which a debug build's may not. */
static bool reads_own_frame(void)
{
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    reader_t reader;
    if (!frame || !open_reader(&reader))
        return !frame;
    read_frames(&reader, (uintptr_t)PyThreadState_Get());
    name_t function = name_of(frame, CO_NAME);
    string_t string;
    bool agrees =
        reader.depth > 0 &&
        read_line(&reader, reader.frames) == PyFrame_GetLineNumber((PyFrameObject *)frame) &&
        strcmp(read_string(&reader, reader.frames->function, &string), function.utf8) == 0;
    Py_XDECREF(function.owner);
    close_reader(&reader);
    return agrees;
}

/* The symbols are outside the stable ABI, so the extension must load without them. */
static bool can_read_python(void)
{
    for (size_t i = 0; i < COUNT_OF(layouts) && !python.layout; i++) {
        if (Py_Version >> 16 != (3 << 8 | layouts[i].minor_version))
            continue;
        python.code_type = (uintptr_t)dlsym(RTLD_DEFAULT, "PyCode_Type");
        *(void **)&python.main_interpreter = dlsym(RTLD_DEFAULT, "PyInterpreterState_Main");
        *(void **)&python.newest_thread = dlsym(RTLD_DEFAULT, "PyInterpreterState_ThreadHead");
        python.layout = &layouts[i];
    }
    return python.main_interpreter && python.newest_thread && reads_own_frame();
}

tutti_status_t tutti_python_show_stacks(tutti_team_t *world)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    find_folders();
    bool can_read = can_read_python();
    PyErr_Restore(type, value, traceback);
    return can_read ? tutti_set_stack_writer(world, write_present_stack, NULL) : TUTTI_OK;
}
