bin_PROGRAMS = tutti
tutti_SOURCES = \
    src/tools/check/check.c \
    src/tools/check/check.h \
    src/tools/check/checks.h \
    src/tools/check/gpus.c \
    src/tools/check/limits.c \
    src/tools/check/report.c \
    src/tools/check/sandbox.c \
    src/tools/child.c \
    src/tools/child.h \
    src/tools/diagnose/diagnose.c \
    src/tools/diagnose/dumps.c \
    src/tools/diagnose/dumps.h \
    src/tools/diagnose/findings.c \
    src/tools/diagnose/findings.h \
    src/tools/diagnose/torch_export.c \
    src/tools/diagnose/torch_export.h \
    src/tools/diagnose/torch_scope.c \
    src/tools/diagnose/torch_scope.h \
    src/tools/gpu.c \
    src/tools/gpu.h \
    src/tools/gpu_pair.c \
    src/tools/gpu_pair.h \
    src/tools/info.c \
    src/tools/json.c \
    src/tools/json.h \
    src/tools/launch.c \
    src/tools/launch.h \
    src/tools/main.c \
    src/tools/mpirun/launcher.c \
    src/tools/mpirun/launcher.h \
    src/tools/mpirun/line.c \
    src/tools/mpirun/line.h \
    src/tools/mpirun/mpirun.c \
    src/tools/mpirun/variables.c \
    src/tools/mpirun/variables.h \
    src/tools/nccl.c \
    src/tools/network.c \
    src/tools/network.h \
    src/tools/output.c \
    src/tools/output.h \
    src/tools/perf/compare.c \
    src/tools/perf/links.c \
    src/tools/perf/perf.c \
    src/tools/perf/reduce_bench.c \
    src/tools/perf/result.c \
    src/tools/perf/result.h \
    src/tools/perf/trial.c \
    src/tools/perf/trial.h \
    src/tools/plan.c \
    src/tools/preload.c \
    src/tools/preload.h \
    src/tools/respawn.c \
    src/tools/respawn.h \
    src/tools/run.c \
    src/tools/scores.c \
    src/tools/scores.h \
    src/tools/tool.c \
    src/tools/tool.h \
    src/tools/tune.c \
    src/tools/tune_link.c \
    src/tools/tune_link.h
tutti_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CPPFLAGS)
tutti_LDFLAGS = -Wl,-rpath,'$$ORIGIN/$(BIN_TO_LIB)'
tutti_LDADD = lib/libtutti.la libplan.la libcoll.la libutils.la $(HWLOC_LIBS) -lm
