/* Prints the findings of every job in an archive, and the archive's notes. */
#ifndef TOOLS_DIAGNOSE_REPORT_H
#define TOOLS_DIAGNOSE_REPORT_H

#include "tools/diagnose/archive.h"

void report_in_words(const archive_t *archive, FILE *stream);
void report_in_json(const archive_t *archive);

#endif
