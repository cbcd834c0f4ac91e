# `make check` runs the C programs, which report in TAP. The tests in cli, interop and project
# need Python and are run by contrib/check.sh.

LOG_DRIVER = env AM_TAP_AWK='$(AWK)' $(SHELL) $(srcdir)/build-aux/tap-driver.sh
AM_TESTS_ENVIRONMENT = export CMOCKA_MESSAGE_OUTPUT=TAP;
TESTS = $(check_PROGRAMS)
check_PROGRAMS = test/run_jobs
TEST_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/test/support -DSOURCE_FOLDER='"$(abs_srcdir)"'

HARNESS = \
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
    test/support/runner.c \
    test/support/exhaustion.h \
    test/support/tickets.h
test_run_jobs_SOURCES = $(HARNESS)
test_run_jobs_CPPFLAGS = $(TEST_CPPFLAGS)
test_run_jobs_LDADD = lib/libtutti.la libplan.la libcoll.la libutils.la -lm
test_run_jobs_LDFLAGS = -no-install
EXTRA_test_run_jobs_DEPENDENCIES =

check_LTLIBRARIES =

include test/fuzz/Makefile.inc
include test/gpu/Makefile.inc
include test/gpu/drop_in/Makefile.inc
include test/jobs/Makefile.inc
include test/simulator/Makefile.inc
include test/support/cuda/Makefile.inc
include test/support/nccl/Makefile.inc
include test/support/plugins/Makefile.inc
include test/unit/Makefile.inc

EXTRA_DIST += \
    test/.clang-tidy \
    test/cli/gpu_faults.c \
    test/cli/small_calls.c \
    test/cli/spoil_sums.c \
    test/cli/test_check.py \
    test/cli/test_command_line.py \
    test/cli/test_completion.py \
    test/cli/test_costs.py \
    test/cli/test_diagnose.py \
    test/cli/test_diagnose_page.py \
    test/cli/test_gpus.py \
    test/cli/test_info.py \
    test/cli/test_locales.py \
    test/cli/test_numerics.py \
    test/cli/test_perf.py \
    test/cli/test_release_flags.py \
    test/cli/test_release_settings.py \
    test/cli/test_respawn.py \
    test/cli/test_run.py \
    test/cli/test_settings.py \
    test/cli/test_stored.py \
    test/cli/test_text.py \
    test/cli/test_top.py \
    test/cli/test_torch_export.py \
    test/cli/test_tune.py \
    test/conftest.py \
    test/data/abi/libtutti.abi \
    test/data/abi/private.suppressions \
    test/data/bench-1.0.json \
    test/data/bench-1.1.json \
    test/data/dumps-1.0/rank0.json \
    test/data/dumps-1.0/rank1.json \
    test/data/dumps-1.0/rank2.json \
    test/data/dumps-1.1/rank0.json \
    test/data/dumps-1.1/rank1.json \
    test/data/dumps-1.2/rank0.json \
    test/data/dumps-1.2/rank1.json \
    test/data/events-1.jsonl \
    test/data/release-0.1.0/README.md \
    test/data/release-0.1.0/algorithms.txt \
    test/data/release-0.1.0/defaults.conf \
    test/data/release-0.1.0/dumps-lost/rank0.json \
    test/data/release-0.1.0/dumps-lost/rank2.json \
    test/data/release-0.1.0/dumps-straggler/rank0.json \
    test/data/release-0.1.0/dumps-straggler/rank1.json \
    test/data/release-0.1.0/dumps-straggler/rank2.json \
    test/data/release-0.1.0/dumps-timeout/rank0.json \
    test/data/release-0.1.0/dumps-timeout/rank1.json \
    test/data/release-0.1.0/dumps-timeout/rank2.json \
    test/data/release-0.1.0/events.jsonl \
    test/data/release-0.1.0/help.txt \
    test/data/release-0.1.0/json-fields.json \
    test/data/release-0.1.0/trace.json \
    test/data/release-0.1.0/tuned.conf \
    test/data/release-0.1.0/tutti.h \
    test/data/result-1.0.json \
    test/data/result-1.1.json \
    test/data/result-1.2.json \
    test/data/settings-1.0-link.conf \
    test/data/settings-1.0.conf \
    test/interop/late_calls.c \
    test/interop/launching.py \
    test/interop/mpi/.clang-tidy \
    test/interop/mpi/bad_arguments.c \
    test/interop/mpi/check.h \
    test/interop/mpi/collectives.c \
    test/interop/mpi/communicators.c \
    test/interop/mpi/cuda.c \
    test/interop/mpi/ending.c \
    test/interop/mpi/failures.c \
    test/interop/mpi/fallbacks.c \
    test/interop/mpi/fault_tolerance.c \
    test/interop/mpi/few_calls.c \
    test/interop/mpi/fortran.F90 \
    test/interop/mpi/huge.c \
    test/interop/mpi/layouts.h \
    test/interop/mpi/lenience.c \
    test/interop/mpi/mismatches.c \
    test/interop/mpi/operations.c \
    test/interop/mpi/padding.c \
    test/interop/mpi/profiler.c \
    test/interop/mpi/progress.c \
    test/interop/mpi/requests.c \
    test/interop/mpi/session.c \
    test/interop/mpi/spawn.c \
    test/interop/mpi/threads.c \
    test/interop/mpi/with_mpi4py.py \
    test/interop/mpis.py \
    test/interop/nccl/skipping_torch.py \
    test/interop/nccl/with_cupy.py \
    test/interop/nccl/with_jax.py \
    test/interop/nccl/with_torch.py \
    test/interop/python/conftest.py \
    test/interop/python/ranks.py \
    test/interop/python/test_arrays.py \
    test/interop/python/test_collectives.py \
    test/interop/python/test_cuda.py \
    test/interop/python/test_debugging_page.py \
    test/interop/python/test_manual.py \
    test/interop/python/test_process.py \
    test/interop/python/test_requests.py \
    test/interop/python/test_stacks.py \
    test/interop/python/test_teams.py \
    test/interop/test_clusters.py \
    test/interop/test_launchers.py \
    test/interop/test_mpi.py \
    test/interop/test_mpi_cuda.py \
    test/interop/test_mpirun.py \
    test/interop/test_nccl.py \
    test/interop/test_nccl_clients.py \
    test/interop/test_pmi.py \
    test/interop/test_restarts.py \
    test/interop/torch/jobs.py \
    test/interop/torch/test_calls.py \
    test/interop/torch/test_failures.py \
    test/interop/torch/test_frameworks.py \
    test/interop/torch/test_groups.py \
    test/interop/torch/test_like_gloo.py \
    test/interop/torch/test_locale.py \
    test/interop/torch/test_package.py \
    test/interop/torch/test_profiler.py \
    test/interop/torch/test_recovery.py \
    test/interop/torch/test_reductions.py \
    test/interop/torch/test_release_names.py \
    test/interop/torch/test_replace.py \
    test/interop/torch/test_stacks.py \
    test/interop/torch/test_training.py \
    test/interop/torch/test_wheels.py \
    test/interop/torch/upstream.py \
    test/interop/test_ucc.py \
    test/interop/ucc_client.c \
    test/interop/ucc_client.h \
    test/interop/ucc_collectives.c \
    test/interop/ucc_defaults.c \
    test/interop/ucc_programs.c \
    test/interop/ucc_teams.c \
    test/interop/with_mpi.c \
    test/models/agreement.pml \
    test/models/doorbell.pml \
    test/project/release_program.c \
    test/project/test_bench.py \
    test/project/test_dependencies.py \
    test/project/test_docs.py \
    test/project/test_examples.py \
    test/project/test_install.py \
    test/project/test_models.py \
    test/project/test_mutants.py \
    test/project/test_release_bench.py \
    test/project/test_release_header.py \
    test/project/test_packaging.py \
    test/project/test_source.py \
    test/project/test_version.py \
    test/support/plugins/faulty.c \
    test/support/rank.py
