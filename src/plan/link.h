/* A link's figures as people type them: `latency=2us bandwidth=50G per-message=0.5us capacity=4`.
 */
#ifndef PLAN_LINK_H
#define PLAN_LINK_H

#include "tutti_team_lib.h"

typedef enum {
    LINK_LATENCY,
    LINK_BANDWIDTH,
    LINK_PER_MESSAGE,
    LINK_CAPACITY,
    LINK_FIGURES
} link_figure_t;

enum { LINK_ALL_FIGURES = (1 << LINK_FIGURES) - 1, LINK_TEXT_BYTES = 128 };

extern const char *const link_figure_names[LINK_FIGURES];

/* Sets the figures that the text has, and a bit in *given for each. */
bool link_parse(tutti_link_t *link, const char *text, unsigned *given, tutti_reason_t *reason);

/* In the form that link_parse reads, as long as the locale is C's. */
void link_format(const tutti_link_t *link, char text[LINK_TEXT_BYTES]);

#endif
