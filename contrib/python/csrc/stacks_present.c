/* The stack writer: where each of the process's Python threads is now. */
#include "stacks_internal.h"

#include <string.h>

#include "stacks.h"

/* How many frames to show: from the user's line outward, and within it. */
enum { MAIN_FRAMES = 40, INNER_FRAMES = 20, OTHER_FRAMES = 3 };

static void add_frame(text_t *text, const reader_t *reader, int index, bool has_folder)
{
    const frame_t *frame = &reader->frames[index];
    string_t file, function;
    const char *path = read_string(reader, frame->file, &file);
    const char *slash = has_folder ? NULL : strrchr(path, '/');
    text_add_place(text, slash ? slash + 1 : path, read_line(reader, frame),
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
            text_add(text, " (in ");
            add_frame(text, reader, 0, false);
            text_add(text, ")");
        }
        text_end_line(text);
    }
    return leader;
}

static void add_main_thread(text_t *text, reader_t *reader, uintptr_t thread)
{
    read_frames(reader, thread);
    if (reader->depth == 0)
        text_add(text, "no Python code\n");
    int leader = add_thread(text, reader, MAIN_FRAMES);
    if (leader > 0)
        text_add(text, "\nwithin that line:\n");
    for (int i = 0; i < leader && i < INNER_FRAMES; i++) {
        add_frame(text, reader, i, true);
        text_end_line(text);
    }
}

static void add_other_thread(text_t *text, reader_t *reader, uintptr_t thread)
{
    uintptr_t id;
    read_frames(reader, thread);
    if (reader->depth == 0 || !read_thread_id(reader, thread, &id))
        return;
    text_add(text, "\nthread ");
    text_add_number(text, id);
    text_add(text, ":");
    text_end_line(text);
    add_thread(text, reader, OTHER_FRAMES);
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

tutti_status_t tutti_python_show_stacks(tutti_team_t *world)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    find_folders();
    bool can_read = can_read_python();
    PyErr_Restore(type, value, traceback);
    return can_read ? tutti_set_stack_writer(world, write_present_stack, NULL) : TUTTI_OK;
}
