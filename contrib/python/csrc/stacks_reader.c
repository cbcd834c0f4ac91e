/* Python's own functions need the GIL, which a stuck thread may hold. So the stack writer reads the
 * interpreter's memory as a debugger would. It takes no lock, writes nothing and has the kernel do
 * each read, so a frame that is freed meanwhile, or an interpreter that shuts down, costs only
 * another try. */
#include "stacks_internal.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Offsets in 64-bit CPython, which keeps them for all releases of a minor version. */
typedef struct {
    unsigned long minor_version;
    /* PyThreadState. Before 3.13, `frame` leads to a _PyCFrame, which has the innermost frame at
     * `in_cframe`; later that is -1. */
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

/* False if the thread has moved on meanwhile. One sign of that is a stack that ends in a generator,
 * which loses its caller when it yields. */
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

void read_frames(reader_t *reader, uintptr_t thread)
{
    for (int tries = 0; tries < MAX_TRIES; tries++)
        if (try_reading_frames(reader, thread))
            return;
    reader->depth = 0;
}

/* An entry of the table begins with the only byte that has its top bit set, which gives its form
 * and how many instructions it covers. InternalDocs/code_objects.md in CPython has the forms. */
int read_line(const reader_t *reader, const frame_t *frame)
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

const char *read_string(const reader_t *reader, uintptr_t address, string_t *string)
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

bool open_reader(reader_t *reader)
{
    return pipe2(reader->pipe, O_CLOEXEC | O_NONBLOCK) == 0;
}

void close_reader(const reader_t *reader)
{
    close(reader->pipe[0]);
    close(reader->pipe[1]);
}

bool read_thread_id(const reader_t *reader, uintptr_t thread, uintptr_t *id)
{
    return peek_word(reader, thread + python.layout->thread_id, id);
}

int try_listing_threads(const reader_t *reader, uintptr_t *threads)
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

/* Whether the reader sees this thread's frame as Python does, which a debug build's may not. */
static bool reads_own_frame(void)
{
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    reader_t reader;
    if (!frame || !open_reader(&reader))
        return !frame;
    read_frames(&reader, (uintptr_t)PyThreadState_Get());
    name_t function = frame_name(frame, CO_NAME);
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
bool can_read_python(void)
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
