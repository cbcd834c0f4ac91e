/* Fits the tables into a terminal, which would wrap long lines and scroll the first ones away. */
#include <string.h>

#include "tools/top/snapshot.h"

/* A frame is drawn from the top of an empty screen. Wrapping is off meanwhile, since some
 * characters are two columns wide. */
#define BEGIN_FRAME "\033[H\033[J\033[?7l"
#define END_FRAME "\033[?7h"

/* Returns the next line. */
static const char *write_line(buffer_t *out, const char *line, size_t width)
{
    const char *end = strchrnul(line, '\n');
    const char *cut = line;
    for (size_t column = 0; column < width && cut < end; column++)
        cut += max_size(text_character_bytes(cut), 1);
    buffer_print(out, "%.*s\n", (int)(cut - line), line);
    return *end ? end + 1 : end;
}

/* The cursor takes the last line. */
void frame_fit(buffer_t *text, size_t height, size_t width)
{
    buffer_add(text, "", 1);
    if (text->failed)
        return;
    buffer_t frame = {0};
    buffer_print(&frame, BEGIN_FRAME);
    const char *rest = text->data;
    for (size_t row = 0; *rest && (row == 0 || row + 2 < height); row++)
        rest = write_line(&frame, rest, width);
    if (*rest && height > 2) {
        bool is_last_line = strchr(rest, '\n') == strrchr(rest, '\n');
        write_line(&frame, is_last_line ? rest : "(a taller window or a pipe shows the rest)",
                   width);
    }
    buffer_print(&frame, END_FRAME);
    buffer_free(text);
    *text = frame;
}
