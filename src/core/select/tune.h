/* Reads the two settings that steer selection: TEAM_LIBS and the rules of TUNE. */
#ifndef CORE_SELECT_TUNE_H
#define CORE_SELECT_TUNE_H

#include "core/context/context.h"

/* A rule without a score gets this plus its number, so that the later one wins. */
enum { TUNE_FIRST = 1 << 30, TUNE_MAX_RULES = 1000 };

typedef struct {
    size_t first, last;
} range_t;

static inline bool range_holds(range_t range, size_t value)
{
    return value >= range.first && value <= range.last;
}

typedef struct {
    unsigned collectives;
    range_t bytes, ranks, hosts;
    tutti_memory_t memory; /* 0 for both */
    int lib;
    char algorithm[48];   /* empty for all */
    bool is_cuda_leaders; /* which stands for other libraries' algorithms; see score.c */
    int radix;            /* 0 leaves it */
    int score;
    const char *text; /* the rule within the setting */
    int length;
} tune_rule_t;

typedef struct {
    tune_rule_t *list;
    int count;
} tune_rules_t;

/* The caller frees rules->list in any case. */
tutti_status_t tune_parse(const value_t *setting, const lib_names_t *libs, tune_rules_t *rules);

/* Refuses the rules for library `lib` that name an algorithm which it does not have. */
tutti_status_t tune_check_algorithms(const value_t *setting, const tune_rules_t *rules, int lib,
                                     const tutti_team_lib_t *table);

/* Sets a bit for each library that TEAM_LIBS allows, and for each that it asks for by name. */
tutti_status_t tune_parse_libs(const value_t *setting, const lib_names_t *libs, unsigned *allowed,
                               unsigned *named);

#endif
