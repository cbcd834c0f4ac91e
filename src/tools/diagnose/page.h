/* The page of `tutti diagnose --html`: for each job its findings in words, and then a picture of
 * each team's last calls. It has no script, and refers to nothing outside itself. */
#ifndef TOOLS_DIAGNOSE_PAGE_H
#define TOOLS_DIAGNOSE_PAGE_H

#include "tools/diagnose/archive.h"

/* The archive must have a job. The caller frees the result. */
buffer_t page_of(const archive_t *archive);

/* The style sheet, in page_style.c. */
extern const char page_style[];

#endif
