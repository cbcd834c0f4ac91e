# Only on request, with clang and -fsanitize=fuzzer-no-link. It reaches into the library's objects.
EXTRA_PROGRAMS = test/run_fuzz
test_run_fuzz_SOURCES = \
    test/fuzz/files.c \
    test/fuzz/fuzz.h \
    test/fuzz/main.c \
    test/fuzz/messages.c \
    test/unit/core/control/fake_job.c \
    test/unit/core/control/fake_job.h
test_run_fuzz_CPPFLAGS = $(TEST_CPPFLAGS) -I$(srcdir)/test/unit
test_run_fuzz_LDFLAGS = -fsanitize=fuzzer -Wl,--wrap=connect
fuzzed = $(lib_libtutti_la_OBJECTS) $(tutti_OBJECTS:%-main.o=)
test_run_fuzz_LDADD = $(fuzzed) $(lib_libtutti_la_LIBADD)
test_run_fuzz_DEPENDENCIES = $(fuzzed) $(noinst_LTLIBRARIES)
EXTRA_DIST += test/fuzz/words.dict
