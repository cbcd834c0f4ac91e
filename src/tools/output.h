/* Where the command's results go: standard output, and the files and folders that options name. */
#ifndef TOOLS_OUTPUT_H
#define TOOLS_OUTPUT_H

/* Exits with `status` if all that was printed has been written, and else with EXIT_FAULT. */
_Noreturn void output_exit(int status);

/* These end the command if it could not write that file, or make that folder with its parents and
 * write a file in it. They leave everything as it was. */
void output_check_file(const char *option, const char *path);
void output_check_folder(const char *option, const char *path);
/* The second, but it returns 0 or an errno value. */
int output_try_folder(const char *path);

#endif
