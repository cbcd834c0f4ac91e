/* The parts of `tutti info --check`, and how they report. */
#ifndef TOOLS_CHECK_CHECKS_H
#define TOOLS_CHECK_CHECKS_H

#include "tools/tool.h"

typedef enum { FINE, NOTE, FAULT } severity_t;

typedef struct {
    bool json;
    int count, faults;
    buffer_t out;
} report_t;

/* ---- report.c ---- */

void report_add(report_t *report, const char *subject, severity_t severity, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* Prints and frees it, and returns the exit status. */
int report_finish(report_t *report);

/* ---- One file each ---- */

void check_limits(report_t *report);
void check_sandbox(report_t *report);
void check_gpus(report_t *report);

#endif
