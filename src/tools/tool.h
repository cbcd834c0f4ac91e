/* What the subcommands of `tutti` share. */
#ifndef TOOLS_TOOL_H
#define TOOLS_TOOL_H

#include <getopt.h>
#include <stdio.h>

#include "tutti_inspect.h"
#include "utils/buffer.h"
#include "utils/text.h"

enum { EXIT_FAULT = 1, EXIT_USAGE = 2 };

int run_main(int argc, char **argv);
int mpirun_main(int argc, char **argv);
int nccl_main(int argc, char **argv);
int perf_main(int argc, char **argv);
int info_main(int argc, char **argv);
int plan_main(int argc, char **argv);
int tune_main(int argc, char **argv);
int top_main(int argc, char **argv);
int diagnose_main(int argc, char **argv);

extern const char *command_name; /* the subcommand, or "" */

/* Print to standard error and end the command, with EXIT_USAGE and EXIT_FAULT. */
_Noreturn void usage_error(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void fatal(const char *format, ...) PRINTF_LIKE(1, 2);

/* Prints a line to standard error, after the command's name, and returns false. */
bool refuse(const char *format, ...) PRINTF_LIKE(1, 2);

/* Ends the command with the library's last error unless the status is TUTTI_OK. */
void must(tutti_status_t status);
void *must_allocate(size_t count, size_t size);
/* The number of hosts that the team's ranks are on. */
int count_hosts(const tutti_team_t *world);

/* The value of a setting such as "JOB_ID", from wherever it comes; "" if the settings are wrong. */
void setting_in_force(const char *name, char *value, size_t capacity);

bool is_help_option(const char *word);

/* getopt_long, except that it answers --help and reports wrong options itself. */
int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help);

/* The argument of the option just read. */
const char *option_path(const char *name);
int option_int(const char *name, long least, long most);
size_t option_bytes(const char *name);
double option_seconds(const char *name);
tutti_memory_t option_memory(const char *name);

/* Prints and frees. */
void print_buffer(buffer_t *buffer);

#endif
