/* How a team library says why it declines. */
#ifndef UTILS_REASON_H
#define UTILS_REASON_H

#include "tutti_team_lib.h"
#include "utils/text.h"

/* Fills in the reason from a format and its arguments, and is false, for the caller to return. */
#define DECLINE(reason, ...) \
    (text_format((reason)->text, sizeof((reason)->text), __VA_ARGS__), false)

/* True if there is no problem. Otherwise the problem is the reason. */
static inline bool accept_unless(const char *problem, tutti_reason_t *reason)
{
    return !problem || DECLINE(reason, "%s", problem);
}

#endif
