# `make check` runs the two C programs, which report in TAP. The tests of the command, in test/tools,
# need Python and are run by contrib/check.sh.

LOG_DRIVER = env AM_TAP_AWK='$(AWK)' $(SHELL) $(srcdir)/build-aux/tap-driver.sh
AM_TESTS_ENVIRONMENT = export CMOCKA_MESSAGE_OUTPUT=TAP;
TESTS = $(check_PROGRAMS)
check_PROGRAMS = test/run_jobs
TEST_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/test/support -DSOURCE_FOLDER='"$(abs_srcdir)"'

test_run_jobs_SOURCES = \
    test/jobs/arguments.c \
    test/jobs/conformance.c \
    test/jobs/failures.c \
    test/jobs/hierarchy.c \
    test/jobs/hosts.c \
    test/jobs/injection.c \
    test/jobs/limits.c \
    test/jobs/random.c \
    test/jobs/records.c \
    test/jobs/requests.c \
    test/jobs/results.c \
    test/jobs/shrink.c \
    test/jobs/startup.c \
    test/jobs/teams.c \
    test/support/driver.c \
    test/support/driver.h \
    test/support/faults.c \
    test/support/faults.h \
    test/support/harness.c \
    test/support/harness.h \
    test/support/model.c \
    test/support/model.h \
    test/support/reference.c \
    test/support/reference.h \
    test/support/runner.c
test_run_jobs_CPPFLAGS = $(TEST_CPPFLAGS)
test_run_jobs_LDADD = lib/libtutti.la libplan.la libutils.la -lm
test_run_jobs_LDFLAGS = -no-install

if WITH_CUDA
test_run_jobs_SOURCES += \
    test/jobs/cuda.c \
    test/jobs/cuda_streams.c \
    test/jobs/gpu.h
test_run_jobs_CPPFLAGS += $(CUDA_CPPFLAGS)
test_run_jobs_LDADD += $(CUDA_LIBS)
endif

if HAVE_CMOCKA
check_PROGRAMS += test/run_unit
endif
test_run_unit_SOURCES = \
    test/support/reference.c \
    test/support/reference.h \
    test/unit/fold.c \
    test/unit/main.c \
    test/unit/placement.c \
    test/unit/plans.c \
    test/unit/text.c \
    test/unit/unit.h
test_run_unit_CPPFLAGS = $(TEST_CPPFLAGS) $(CMOCKA_CFLAGS)
test_run_unit_LDADD = libplan.la libfold.la libutils.la $(CMOCKA_LIBS) -lm

# Only on request, with clang and -fsanitize=fuzzer-no-link. It reaches into the library's objects.
EXTRA_PROGRAMS = test/run_fuzz
test_run_fuzz_SOURCES = \
    test/fuzz/files.c \
    test/fuzz/fuzz.h \
    test/fuzz/main.c \
    test/fuzz/messages.c
test_run_fuzz_CPPFLAGS = $(TEST_CPPFLAGS)
test_run_fuzz_LDFLAGS = -fsanitize=fuzzer
fuzzed = $(lib_libtutti_la_OBJECTS) $(tutti_OBJECTS:%-main.o=)
test_run_fuzz_LDADD = $(fuzzed) $(lib_libtutti_la_LIBADD)
test_run_fuzz_DEPENDENCIES = $(fuzzed) $(noinst_LTLIBRARIES)

EXTRA_DIST += \
    test/abi/libtutti.abi \
    test/abi/private.suppressions \
    test/fuzz/words.dict \
    test/models/bell.pml \
    test/models/shrink.pml \
    test/plugins/faulty.c \
    test/stored/dumps-1.0/rank0.json \
    test/stored/dumps-1.0/rank1.json \
    test/stored/dumps-1.0/rank2.json \
    test/stored/events-1.jsonl \
    test/stored/result-1.0.json \
    test/stored/settings-1.0.conf \
    test/tools/conftest.py \
    test/tools/mpi_collectives.c \
    test/tools/rank.py \
    test/tools/small_calls.c \
    test/tools/test_diagnose.py \
    test/tools/test_docs.py \
    test/tools/test_info.py \
    test/tools/test_install.py \
    test/tools/test_launchers.py \
    test/tools/test_models.py \
    test/tools/test_mpi.py \
    test/tools/test_perf.py \
    test/tools/test_run.py \
    test/tools/test_settings.py \
    test/tools/test_source.py \
    test/tools/test_stored.py \
    test/tools/test_tune.py \
    test/tools/ucc_client.c \
    test/torch/jobs.py \
    test/torch/test_calls.py \
    test/torch/test_groups.py \
    test/torch/test_package.py \
    test/torch/test_profiler.py \
    test/torch/test_training.py \
    test/torch/upstream.py
