#include "core/select/tune.h"

#include <stdlib.h>
#include <string.h>

#include "plan/plan.h"
#include "utils/text.h"

enum { MAX_RULE_BYTES = 400 };

#define CUDA_LEADERS_COLLECTIVES                                                         \
    (TUTTI_BIT(TUTTI_ALLREDUCE) | TUTTI_BIT(TUTTI_REDUCE) | TUTTI_BIT(TUTTI_BROADCAST) | \
     TUTTI_BIT(TUTTI_REDUCE_SCATTER) | TUTTI_BIT(TUTTI_REDUCE_SCATTERV))

PRINTF_LIKE(4, 5)
static tutti_status_t refuse(const value_t *setting, const tune_rules_t *rules,
                             const tune_rule_t *rule, const char *format, ...)
{
    char problem[800];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(problem, sizeof(problem), format, arguments);
    va_end(arguments);
    return error_set(TUTTI_ERR_CONFIG, "TUTTI_TUNE (from %s), rule %d at column %d, \"%.*s\": %s",
                     setting->origin, (int)(rule - rules->list) + 1,
                     (int)(rule->text - setting->text) + 1, min_int(rule->length, 120), rule->text,
                     problem);
}

static int find_lib(const lib_names_t *libs, const char *name, char *known, size_t capacity)
{
    *known = '\0';
    for (int i = 0; i < libs->count; i++) {
        if (text_equals_any_case(libs->names[i], name))
            return i;
        text_append(known, capacity, "%s%s", i ? ", " : "", libs->names[i]);
    }
    return -1;
}

/* Ends `text` at the mark and returns what follows, or NULL. */
static char *cut_at(char *text, char mark)
{
    char *rest = strchr(text, mark);
    if (rest)
        *rest++ = '\0';
    return rest ? text_trim(rest) : NULL;
}

/* "4k-1m", "4k-", "4k-inf", "-1m" or "4k"; both ends count. */
static bool parse_range(const char *field, range_t *range)
{
    char copy[MAX_RULE_BYTES];
    text_format(copy, sizeof(copy), "%s", field);
    const char *last = cut_at(copy, '-');
    const char *first = text_trim(copy);
    last = last ? last : first;
    *range = (range_t){0, SIZE_MAX};
    return (*first || *last) && (!*first || text_to_bytes(first, &range->first)) &&
           (!*last || text_equals_any_case(last, "inf") || text_to_bytes(last, &range->last)) &&
           range->first <= range->last;
}

static bool parse_collectives(const char *field, unsigned *collectives)
{
    char copy[MAX_RULE_BYTES];
    text_format(copy, sizeof(copy), "%s", field);
    unsigned found = 0;
    for (char *name = copy, *rest; name; name = rest) {
        rest = cut_at(name, ',');
        int collective = collective_by_name(text_trim(name));
        if (collective < 0)
            return false;
        /* A message must be received by the library that sent it. */
        found |= collective_traits[collective].point_to_point
                     ? TUTTI_BIT(TUTTI_SEND) | TUTTI_BIT(TUTTI_RECV)
                     : TUTTI_BIT(collective);
    }
    *collectives = found;
    return true;
}

static bool parse_condition(const char *field, tune_rule_t *rule)
{
    if (text_equals_any_case(field, "host") || text_equals_any_case(field, "cuda")) {
        rule->memory = text_equals_any_case(field, "host") ? TUTTI_MEMORY_HOST : TUTTI_MEMORY_CUDA;
        return true;
    }
    if (text_begins_any_case(field, "ranks="))
        return parse_range(field + 6, &rule->ranks);
    if (text_begins_any_case(field, "hosts="))
        return parse_range(field + 6, &rule->hosts);
    return parse_collectives(field, &rule->collectives) || parse_range(field, &rule->bytes);
}

static tutti_status_t parse_rule(const value_t *setting, const lib_names_t *libs,
                                 const tune_rules_t *rules, tune_rule_t *rule)
{
    char copy[MAX_RULE_BYTES];
    if (rule->length >= MAX_RULE_BYTES)
        return refuse(setting, rules, rule, "a rule is limited to %d characters",
                      MAX_RULE_BYTES - 1);
    text_format(copy, sizeof(copy), "%.*s", rule->length, rule->text);
    char *field = copy;
    for (char *rest; (rest = cut_at(field, ':')) != NULL; field = rest)
        if (!parse_condition(text_trim(field), rule))
            return refuse(setting, rules, rule,
                          "\"%s\" is not a collective, a rising range of sizes such as 4k-1m, "
                          "host, cuda, ranks=RANGE or hosts=RANGE",
                          text_trim(field));
    const char *score = cut_at(field, '=');
    const char *radix = cut_at(field, '@');
    const char *algorithm = cut_at(field, '/');
    char known[400];
    if ((rule->lib = find_lib(libs, text_trim(field), known, sizeof(known))) < 0)
        return refuse(setting, rules, rule, "\"%s\" is not a team library; there are %s",
                      text_trim(field), known);
    if (score && !text_to_int(score, 0, TUNE_FIRST - 1, &rule->score))
        return refuse(setting, rules, rule, "the score \"%s\" is not a whole number from 0 to %d",
                      score, TUNE_FIRST - 1);
    if (radix && (!algorithm || !text_to_int(radix, 2, PLAN_MAX_RADIX, &rule->radix)))
        return refuse(setting, rules, rule,
                      "a radix from 2 to %d follows an algorithm, as in ucx/knomial@4",
                      PLAN_MAX_RADIX);
    if (algorithm && !*algorithm)
        return refuse(setting, rules, rule, "no algorithm follows the slash");
    text_format(rule->algorithm, sizeof(rule->algorithm), "%s", algorithm ? algorithm : "");
    rule->is_cuda_leaders = strcmp(libs->names[rule->lib], "cuda") == 0 &&
                            text_equals_any_case(rule->algorithm, "leaders") &&
                            rule->collectives & CUDA_LEADERS_COLLECTIVES;
    if (rule->is_cuda_leaders)
        rule->collectives &= CUDA_LEADERS_COLLECTIVES;
    return TUTTI_OK;
}

tutti_status_t tune_parse(const value_t *setting, const lib_names_t *libs, tune_rules_t *rules)
{
    static const range_t all = {0, SIZE_MAX};
    *rules = (tune_rules_t){0};
    for (const char *at = setting->text; *(at += strspn(at, "; \t\r\n"));) {
        if (rules->count == TUNE_MAX_RULES)
            return error_set(TUTTI_ERR_CONFIG, "TUTTI_TUNE (from %s) is limited to %d rules",
                             setting->origin, TUNE_MAX_RULES);
        tune_rule_t *list = realloc(rules->list, (size_t)(rules->count + 1) * sizeof(*list));
        if (!list)
            return error_no_memory();
        rules->list = list;
        tune_rule_t *rule = &list[rules->count++];
        *rule = (tune_rule_t){~0U,
                              all,
                              all,
                              all,
                              .score = TUNE_FIRST,
                              .text = at,
                              .length = (int)strcspn(at, ";\r\n")};
        tutti_status_t status = parse_rule(setting, libs, rules, rule);
        if (status != TUTTI_OK)
            return status;
        at += rule->length;
    }
    return TUTTI_OK;
}

/* Whether this is the algorithm that the rule asks for; if not, it joins the list of those known.
 */
static bool fits(const tune_rule_t *rule, const char *name, unsigned collectives, char *known,
                 size_t capacity)
{
    if (!(collectives & rule->collectives))
        return false;
    char listed[64];
    text_format(listed, sizeof(listed), " %s,", name);
    if (!strstr(known, listed))
        text_append(known, capacity, "%s", listed);
    return text_equals_any_case(name, rule->algorithm);
}

tutti_status_t tune_check_algorithms(const value_t *setting, const tune_rules_t *rules, int lib,
                                     const tutti_team_lib_t *table)
{
    for (const tune_rule_t *rule = rules->list; rules->count && rule < rules->list + rules->count;
         rule++) {
        if (rule->lib != lib || !*rule->algorithm)
            continue;
        char known[600] = "";
        bool found = rule->is_cuda_leaders;
        bool has_radix = false;
        for (const tutti_algorithm_t *own = table->algorithms; own && own->name; own++)
            found |= fits(rule, own->name, own->collectives, known, sizeof(known));
        for (const plan_algorithm_t *plan = plan_algorithms; table->transport && plan->name; plan++)
            if (fits(rule, plan->name, plan->collectives, known, sizeof(known))) {
                found = true;
                has_radix |= plan->has_radix;
            }
        if (!found)
            return refuse(setting, rules, rule, "%s has no algorithm \"%s\" for that; it has%.*s",
                          table->name, rule->algorithm, *known ? (int)strlen(known) - 1 : 5,
                          *known ? known : " none");
        if (rule->radix && !has_radix)
            return refuse(setting, rules, rule, "%s takes no radix", rule->algorithm);
    }
    return TUTTI_OK;
}

tutti_status_t tune_parse_libs(const value_t *setting, const lib_names_t *libs, unsigned *allowed,
                               unsigned *named)
{
    bool all_but = *setting->text == '^' || !*setting->text;
    unsigned listed = 0;
    for (const char *at = setting->text + (*setting->text == '^');
         *(at += strspn(at, all_but ? "^, \t" : ", \t")); at += strcspn(at, ", \t")) {
        char name[2 * LIB_NAME_BYTES];
        char known[400];
        text_format(name, sizeof(name), "%.*s", (int)strcspn(at, ", \t"), at);
        int lib = find_lib(libs, name, known, sizeof(known));
        if (lib < 0)
            return error_set(
                TUTTI_ERR_CONFIG,
                "TUTTI_TEAM_LIBS=%.200s (from %s): \"%s\" is not a team library; there are %s",
                setting->text, setting->origin, name, known);
        listed |= 1U << lib;
    }
    *allowed = all_but ? ~listed : listed;
    *named = all_but ? 0 : listed;
    return TUTTI_OK;
}
