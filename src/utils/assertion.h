/* Assertions on the library's own invariants. They are checked with --enable-assertions, which the
 * sanitizer stages use; otherwise they are compiled and never evaluated. A caller's mistake is an
 * error, and never an assertion. */
#ifndef UTILS_ASSERTION_H
#define UTILS_ASSERTION_H

#ifndef WITH_ASSERTIONS
#define WITH_ASSERTIONS 0
#endif

_Noreturn void assertion_failed(const char *file, int line, const char *condition);

#define ASSERT(condition) \
    (WITH_ASSERTIONS && !(condition) ? assertion_failed(__FILE__, __LINE__, #condition) : (void)0)

#endif
