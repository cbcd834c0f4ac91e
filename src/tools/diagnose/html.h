/* Writes users' text into HTML, so that it stays text. */
#ifndef TOOLS_DIAGNOSE_HTML_H
#define TOOLS_DIAGNOSE_HTML_H

#include "utils/buffer.h"

/* `before` and `after` are markup. In the text, U+FFFD takes the place of each byte that is not
 * UTF-8, of each control character but the newline, and of each that turns the writing around. */
void html_text(buffer_t *out, const char *before, const char *text, const char *after);

/* The same, but a text of more than a thousand bytes or so is cut, and ends in "...". */
void html_short_text(buffer_t *out, const char *before, const char *text, const char *after);

#endif
