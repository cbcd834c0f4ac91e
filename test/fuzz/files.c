/* What users write and store: settings, rules, dumps and results. */
#include "core/bootstrap/launcher.h"
#include "core/component/modules.h"
#include "core/select/score.h"
#include "fuzz.h"
#include "plan/cost.h"
#include "plan/link.h"
#include "tools/diagnose/page.h"
#include "tools/diagnose/torch_export.h"
#include "tools/perf/result.h"

void fuzz_settings(input_t input)
{
    /* The input must not choose a file to read. */
    if (strcasestr(input.data, "CONFIG_FILE"))
        return;
    char given[64];
    settings_t settings;
    text_format(given, sizeof(given), "CONFIG_FILE=%s", input_as_file(input));
    tutti_status_t status = settings_load(&settings, TUTTI_OPTIONS(.settings = given));
    REQUIRE(status == TUTTI_OK || (status == TUTTI_ERR_CONFIG && *tutti_last_error()));
    tutti_link_t link = cost_network;
    tutti_reason_t reason = {""};
    if (link_parse(&link, input.data, &(unsigned){0}, &reason))
        REQUIRE(link.latency >= 0 && link.per_message >= 0 && link.per_byte > 0);
    else
        REQUIRE(*reason.text);
    /* The job's id stands in for the list of hosts that Slurm gives. */
    if (status == TUTTI_OK) {
        setenv("SLURM_STEP_NUM_TASKS", "2", true);
        setenv("SLURM_PROCID", "1", true);
        setenv("SLURM_STEP_NODELIST", setting_text(&settings, SETTING_JOB_ID), true);
        launcher_read(&(launcher_t){0}, &settings, 0);
    }
    settings_free(&settings);
}

void fuzz_rules(input_t input)
{
    static const tutti_transport_t *(*const has_transport)(void *) = (void *)abort;
    static score_table_t plans;
    if (!plans.count)
        score_add_plans(&plans, &(tutti_transport_t){.link = cost_network, .score = 10}, 1,
                        (spread_t){4, 4, 4});
    const value_t setting = {(char *)input.data, "the input", 0};
    lib_names_t names;
    tune_rules_t rules;
    REQUIRE(modules_list("", &names) == TUTTI_OK);
    tune_parse_libs(&setting, &names, &(unsigned){0}, &(unsigned){0});
    if (tune_parse(&setting, &names, &rules) == TUTTI_OK &&
        tune_check_algorithms(&setting, &rules, 1,
                              &(tutti_team_lib_t){.name = "ucx", .transport = has_transport}) ==
            TUTTI_OK) {
        score_table_t table = {0};
        for (int i = 0; i < plans.count; i++)
            score_add(&table, &plans.entries[i]);
        REQUIRE(score_finish(&table, &rules, 4, 2));
        for (int i = 0; i < table.count; i++)
            REQUIRE(table.entries[i].candidate.first_byte <= table.entries[i].candidate.last_byte);
        score_free(&table);
    }
    free(rules.list);
}

/* A form feed separates the files of an input. */
static input_t next_file(input_t *input)
{
    input_t file = {input->data, strcspn(input->data, "\f")};
    size_t taken = min_size(file.bytes + 1, input->bytes);
    *input = (input_t){input->data + taken, input->bytes - taken};
    return file;
}

void fuzz_dumps(input_t input)
{
    archive_t archive = {0};
    for (int files = 0; input.bytes && files < 4; files++)
        archive_read(&archive, input_as_file(next_file(&input)));
    archive_examine(&archive);
    for (const job_t *job = archive.jobs; job; job = job->next)
        if (job->size <= 4)
            torch_export(job, "exported");
    if (archive.jobs) {
        buffer_t page = page_of(&archive);
        REQUIRE(!strstr(page.data, "<script"));
        buffer_free(&page);
    }
    archive_free(&archive);
}

void fuzz_results(input_t input)
{
    const char *stored = SOURCE_FOLDER "/test/data/result-1.0.json";
    const char *path = input_as_file(input);
    REQUIRE(results_compare(path, path, true) != EXIT_FAULT);
    results_compare(stored, path, false);
}
