/* A picture as an HTML table with its legend. The classes are those of page_style.c. */
#ifndef TOOLS_DIAGNOSE_PICTURE_HTML_H
#define TOOLS_DIAGNOSE_PICTURE_HTML_H

#include "tools/diagnose/picture.h"

void picture_write_html(buffer_t *out, const picture_t *picture);

#endif
