/* The lines of `tutti info --check`, as text or JSON. */
#include <stdarg.h>
#include <stdlib.h>

#include "tools/check/checks.h"

void report_add(report_t *report, const char *subject, severity_t severity, const char *format, ...)
{
    static const char *const names[] = {"ok", "note", "FAULT"};
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    report->faults += severity == FAULT;
    if (!report->json) {
        buffer_print(&report->out, "%-6s %-15s %s\n", names[severity], subject, text);
        return;
    }
    buffer_json(&report->out, report->count++ ? ",\n  {\"check\": " : "[\n  {\"check\": ", subject);
    buffer_json(&report->out, ", \"result\": ", severity == FAULT ? "fault" : names[severity]);
    buffer_json(&report->out, ", \"detail\": ", text);
    buffer_print(&report->out, "}");
}

int report_finish(report_t *report)
{
    buffer_print(&report->out, "%s", report->json ? "\n]\n" : "");
    print_buffer(&report->out);
    return report->faults ? EXIT_FAULT : EXIT_SUCCESS;
}
