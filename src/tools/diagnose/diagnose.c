/* tutti diagnose: reads its options and the dumps, and writes each output that was asked for. */
#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/page.h"
#include "tools/diagnose/report.h"
#include "tools/diagnose/torch_export.h"
#include "tools/output.h"

static const char help[] =
    "Usage: tutti diagnose [OPTION]... DUMP-OR-FOLDER...\n"
    "       tutti diagnose [OPTION]... --job ID\n"
    "\n"
    "Reads the ranks' flight recorders side by side, and says which team, call and ranks went\n"
    "wrong; if nothing did, which rank usually arrives last. Exits 1 if it finds a fault.\n"
    "\n"
    "      --job ID            ask your running job on this host for dumps first\n"
    "      --html FILE         also write a page with a picture of the ranks' last calls;\n"
    "                          if FILE is -, print the page and nothing else\n"
    "      --export-torch DIR  also write the latest job's dumps for torchfrtrace\n"
    "      --json              print JSON\n"
    "\n"
    "Examples:\n"
    "  tutti diagnose /tmp/tutti-$(id -u)\n"
    "  tutti diagnose --job 4711 --html hang.html\n";

typedef struct {
    const char *job_id, *page_path, *torch_folder; /* each may be NULL */
    bool json, prints_page;
} options_t;

/* Whoever forgets the page's name must not lose the dump or the option that follows. */
static const char *option_page_path(void)
{
    const char *path = option_path("--html");
    if (strncmp(path, "--", 2) == 0 || archive_is_name_of_dump(path))
        usage_error("--html takes the name of the page to write, such as report.html, and not %s",
                    path);
    return path;
}

static options_t read_options(int argc, char **argv)
{
    static const struct option known[] = {{"job", required_argument, NULL, 'I'},
                                          {"html", required_argument, NULL, 'H'},
                                          {"export-torch", required_argument, NULL, 'T'},
                                          {"json", no_argument, NULL, 'J'},
                                          {0}};
    options_t options = {0};
    for (int option; (option = next_option(argc, argv, ":", known, help)) != -1;)
        if (option == 'I')
            options.job_id = optarg;
        else if (option == 'H')
            options.page_path = option_page_path();
        else if (option == 'T')
            options.torch_folder = option_path("--export-torch");
        else
            options.json = true;
    options.prints_page = options.page_path && strcmp(options.page_path, "-") == 0;
    if (!options.job_id && optind == argc)
        usage_error("give dumps, their folder, or --job ID%s",
                    options.page_path ? "; the word after --html names the page to write" : "");
    if (options.prints_page && options.json)
        usage_error("--json and --html - would both print; give --html the name of a file");
    return options;
}

static void take_dump(const char *path, void *archive)
{
    if (path)
        archive_read(archive, path);
    else
        archive_note(archive, "a rank does not answer, so it is stopped or cannot write its dump");
}

static void write_page(const archive_t *archive, const options_t *options)
{
    buffer_t page = page_of(archive);
    if (options->prints_page) {
        print_buffer(&page);
        return;
    }
    int error = buffer_replace_file(&page, options->page_path);
    buffer_free(&page);
    if (error)
        fatal("cannot write %s: %s", options->page_path, text_errno(error));
}

static bool has_fault(const archive_t *archive)
{
    for (const job_t *job = archive->jobs; job; job = job->next)
        if (findings_show_fault(job->findings))
            return true;
    return false;
}

int diagnose_main(int argc, char **argv)
{
    options_t options = read_options(argc, argv);
    if (options.page_path && !options.prints_page)
        output_check_file("--html", options.page_path);
    if (options.torch_folder)
        output_check_folder("--export-torch", options.torch_folder);

    archive_t archive = {0};
    if (options.job_id)
        must(tutti_inspect_job(options.job_id, take_dump, &archive));
    for (int i = optind; i < argc; i++)
        archive_read(&archive, argv[i]);
    archive_examine(&archive);

    if (options.json)
        report_in_json(&archive);
    else if (!options.prints_page)
        report_in_words(&archive, stdout);
    else if (!archive.jobs)
        report_in_words(&archive, stderr); /* the notes say why there is no page */
    if (!archive.jobs)
        fatal("no dump could be read");
    if (options.page_path)
        write_page(&archive, &options);
    if (options.torch_folder)
        torch_export(archive.jobs, options.torch_folder);
    bool fault = has_fault(&archive);
    archive_free(&archive);
    return fault ? EXIT_FAULT : EXIT_SUCCESS;
}
