/* Each launcher has rules of its own for which ranks get a variable:
 *
 *   Open MPI 4   -x counts for its own context, and is an error beside mca_base_env_list.
 *   Open MPI 5   -x in the first context counts for all, and outweighs mca_base_env_list.
 *   Hydra        passes everything, unless a filter such as -genvnone or -envlist is given. -env
 *                outweighs -genv. In Intel's, a context with a filter of its own loses -genv too.
 *
 * Wherever the user sets LD_PRELOAD, the preload is appended in place. */
#include "tools/mpirun/variables.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/tool.h"

#define PRELOAD "LD_PRELOAD"
#define ENV_LIST "mca_base_env_list"

/* ---- Assignments: NAME=VALUE, or NAME for the value in this process ---- */

static bool sets(const char *assignment, const char *name)
{
    size_t length = strlen(name);
    return assignment && strncmp(assignment, name, length) == 0 &&
           (assignment[length] == '=' || !assignment[length]);
}

static const char *value_of(const char *assignment)
{
    const char *equals = strchr(assignment, '=');
    return equals ? equals + 1 : getenv(assignment);
}

static bool option_sets(const line_option_t *option, const char *name)
{
    return line_option_is(option, "x env genv") && sets(option->values[0], name);
}

static bool context_sets(const app_context_t *context, const char *name)
{
    for (size_t i = 0; i < context->option_count; i++)
        if (option_sets(&context->options[i], name))
            return true;
    return false;
}

static size_t count_contexts(const mpi_job_t *job)
{
    return job->command.count + job->file.count;
}

static app_context_t *context_at(const mpi_job_t *job, size_t index)
{
    return index < job->command.count ? &job->command.contexts[index]
                                      : &job->file.contexts[index - job->command.count];
}

static void add_option(app_context_t *context, const char *word, const char *value)
{
    words_add(&context->added, word);
    words_add(&context->added, value);
}

/* The assignment of LD_PRELOAD with the user's libraries, or NULL for none, and then Tutti's alone.
 */
static const char *preload_after(const mpi_job_t *job, const char *libraries)
{
    char *assignment = word_format(PRELOAD "="),
         *rest = word_format("%s", libraries ? libraries : "");
    for (char *library; (library = strsep(&rest, ": ")) != NULL;)
        if (*library && strcmp(library, job->preload) != 0)
            assignment = word_format("%s%s:", assignment, library);
    return word_format("%s%s", assignment, job->preload);
}

static void extend_own_preloads(const mpi_job_t *job, app_context_t *context)
{
    for (size_t i = 0; i < context->option_count; i++) {
        const char **values = context->options[i].values;
        if (!option_sets(&context->options[i], PRELOAD))
            continue;
        values[0] = preload_after(job, values[1] ? values[1] : value_of(values[0]));
        values[1] = NULL;
    }
}

/* UCC_TUTTI_DUMP is another name for MPI_TUTTI_DUMP, and is on whatever its value. */
static void translate_dump(bool is_given)
{
    if (is_given)
        setenv("MPI_TUTTI_DUMP", "1", false);
}

static words_t find_own_names(void)
{
    static const char *const prefixes[] = {"TUTTI_", "MPI_TUTTI_", "UCC_TUTTI_"};
    words_t names = {0};
    for (char **variable = environ; *variable; variable++)
        for (size_t i = 0; i < COUNT_OF(prefixes); i++)
            if (strncmp(*variable, prefixes[i], strlen(prefixes[i])) == 0)
                words_add(&names, word_format("%.*s", (int)strcspn(*variable, "="), *variable));
    return names;
}

/* ---- Open MPI ---- */

static const char **find_parameter_option(const mpi_job_t *job, const char *name)
{
    size_t contexts = job->launcher.kind == LAUNCHER_OPEN_MPI_4 ? 1 : job->command.count;
    for (size_t c = 0; c < contexts; c++)
        for (size_t i = 0; i < job->command.contexts[c].option_count; i++) {
            line_option_t *option = &job->command.contexts[c].options[i];
            if (line_option_is(option, "mca gmca omca gomca") && option->values[1] &&
                strcmp(option->values[0], name) == 0)
                return &option->values[1];
        }
    return NULL;
}

static const char *read_parameter(const char *path, const char *name)
{
    buffer_t text = {0};
    const char *found = NULL;
    char *rest = buffer_read_file(&text, path, MIB) == 0 ? text.data : NULL;
    for (char *row; (row = strsep(&rest, "\n")) != NULL;)
        if (strcmp(text_trim(strsep(&row, "=")), name) == 0 && row)
            found = text_trim(row);
    return found;
}

/* An MCA parameter, or NULL. ompi_info would know too, but takes a third of a second. */
static const char *find_parameter(const mpi_job_t *job, const char *name)
{
    const char **option = find_parameter_option(job, name);
    const char *value = option ? *option : getenv(word_format("OMPI_MCA_%s", name));
    const char *home = getenv("HOME");
    if (!value && home)
        value = read_parameter(word_format("%s/.openmpi/mca-params.conf", home), name);
    char path[PATH_MAX];
    if (value || !realpath(job->launcher.path, path))
        return value;
    const char *prefix = dirname(dirname(path));
    const char *folder = strcmp(prefix, "/usr") ? word_format("%s/etc", prefix) : "/etc/openmpi";
    return read_parameter(word_format("%s/openmpi-mca-params.conf", folder), name);
}

static words_t split(const char *list, const char *delimiter)
{
    words_t words = {0};
    char *rest = word_format("%s", list ? list : "");
    for (char *word; (word = strsep(&rest, delimiter)) != NULL;)
        if (*word)
            words_add(&words, word);
    return words;
}

static const char *find_assignment(const words_t *assignments, const char *name)
{
    for (size_t i = assignments->count; i-- > 0;)
        if (sets(assignments->items[i], name))
            return assignments->items[i];
    return NULL;
}

/* What the -x options in the files of --tune set. */
static words_t read_tune_files(const mpi_job_t *job)
{
    const line_option_t *tune = line_find(&job->command, "tune");
    words_t paths = split(tune ? tune->values[0] : NULL, ","), assignments = {0};
    for (size_t p = 0; p < paths.count; p++) {
        line_t file = line_read(&job->launcher, paths.items[p]);
        for (size_t c = 0; c < file.count; c++)
            for (size_t i = 0; i < file.contexts[c].option_count; i++) {
                const line_option_t *option = &file.contexts[c].options[i];
                if (line_option_is(option, "x") && option->values[0])
                    words_add(&assignments, option->values[0]);
            }
    }
    return assignments;
}

static void replace_env_list(const mpi_job_t *job, const words_t *listed, const words_t *added,
                             const char *delimiter)
{
    const char *list = "";
    for (size_t i = 0; i < listed->count; i++)
        if (!sets(listed->items[i], PRELOAD))
            list = word_format("%s%s%s", list, listed->items[i], delimiter);
    for (size_t i = 0; i < added->count; i++)
        list = word_format("%s%s%s", list, i ? delimiter : "", added->items[i]);
    const char **option = find_parameter_option(job, ENV_LIST);
    if (option)
        *option = list;
    else
        setenv("OMPI_MCA_" ENV_LIST, list, true);
}

static void pass_through_open_mpi(mpi_job_t *job)
{
    bool is_version_4 = job->launcher.kind == LAUNCHER_OPEN_MPI_4;
    const char *list = find_parameter(job, ENV_LIST);
    const char *delimiter =
        list && is_version_4 ? find_parameter(job, ENV_LIST "_delimiter") : NULL;
    delimiter = delimiter ? delimiter : ";";
    words_t listed = split(list, delimiter), given = read_tune_files(job);
    for (size_t i = 0; i < listed.count; i++)
        words_add(&given, listed.items[i]);
    translate_dump(find_assignment(&given, "UCC_TUTTI_DUMP"));

    words_t names = find_own_names(), added = {0};
    for (size_t i = 0; i < names.count; i++)
        if (!find_assignment(&given, names.items[i]))
            words_add(&added, names.items[i]);
    const char *own_preload = find_assignment(&given, PRELOAD);
    words_add(&added, preload_after(job, value_of(own_preload ? own_preload : PRELOAD)));

    if (list && is_version_4) {
        replace_env_list(job, &listed, &added, delimiter);
        return;
    }
    for (size_t c = 0; c < (is_version_4 ? count_contexts(job) : 1); c++)
        for (size_t i = 0; i < added.count; i++) {
            const char *assignment = added.items[i];
            if (!context_sets(context_at(job, c), sets(assignment, PRELOAD) ? PRELOAD : assignment))
                add_option(context_at(job, c), "-x", assignment);
        }
}

/* ---- Hydra ---- */

static const char *join_own_names(void)
{
    words_t names = find_own_names();
    const char *list = "";
    for (size_t i = 0; i < names.count; i++)
        list = word_format("%s%s%s", list, i ? "," : "", names.items[i]);
    return list;
}

/* Lets these names through the context's filters. Returns whether one is for this context alone. */
static bool widen_filters(app_context_t *context, const char *names)
{
    bool has_own_filter = false;
    for (size_t i = 0; i < context->option_count; i++) {
        line_option_t *option = &context->options[i];
        bool is_own = line_option_is(option, "envnone envlist");
        has_own_filter |= is_own;
        if (line_option_is(option, "envnone genvnone"))
            *option = (line_option_t){is_own ? "-envlist" : "-genvlist", {names}};
        else if (line_option_is(option, "envlist genvlist") && option->values[0])
            option->values[0] = word_format("%s,%s", option->values[0], names);
    }
    return has_own_filter;
}

static const char *find_global_preload(const mpi_job_t *job)
{
    const char *found = NULL;
    for (size_t c = 0; c < count_contexts(job); c++)
        for (size_t i = 0; i < context_at(job, c)->option_count; i++) {
            const line_option_t *option = &context_at(job, c)->options[i];
            if (line_option_is(option, "genv") && option_sets(option, PRELOAD))
                found = option->values[0];
        }
    return found;
}

static bool is_filtered_by_environment(const mpi_job_t *job)
{
    const char *choices = "genvall genvlist genvnone";
    const char *mode =
        getenv(job->launcher.kind == LAUNCHER_INTEL ? "I_MPI_HYDRA_ENV" : "HYDRA_ENV");
    return mode && strcmp(mode, "all") != 0 && !line_find(&job->command, choices) &&
           !line_find(&job->file, choices);
}

static void pass_through_hydra(mpi_job_t *job)
{
    const char *names = join_own_names(), *preload = find_global_preload(job);
    if (!preload) {
        preload = preload_after(job, getenv(PRELOAD));
        add_option(context_at(job, 0), "-genv", preload);
    }
    if (is_filtered_by_environment(job))
        add_option(context_at(job, 0), "-genvlist", names);
    for (size_t c = 0; c < count_contexts(job); c++)
        if (widen_filters(context_at(job, c), names))
            add_option(context_at(job, c), "-env", preload); /* a later -env outweighs it */
}

void variables_pass(mpi_job_t *job)
{
    translate_dump(getenv("UCC_TUTTI_DUMP"));
    for (size_t c = 0; c < count_contexts(job); c++) {
        translate_dump(context_sets(context_at(job, c), "UCC_TUTTI_DUMP"));
        extend_own_preloads(job, context_at(job, c));
    }
    if (launcher_is_open_mpi(&job->launcher))
        pass_through_open_mpi(job);
    else
        pass_through_hydra(job);
}
