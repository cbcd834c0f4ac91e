ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(srcdir)/src -I$(srcdir)/src/api
# Fusing a multiplication into an addition would change the bits of a reduction.
AM_CFLAGS = -std=gnu11 -ffp-contract=off -fno-semantic-interposition -pthread \
    -Wall -Wextra -Wshadow -Wformat -Wvla -Wstrict-prototypes -Wmissing-prototypes $(WERROR)

include_HEADERS = src/api/tutti.h src/api/tutti_team_lib.h
pkgconfig_DATA = tutti.pc
cmakedir = $(libdir)/cmake/Tutti
cmake_DATA = TuttiConfig.cmake TuttiConfigVersion.cmake
dist_man_MANS = docs/tutti.1
dist_doc_DATA = LICENSE
noinst_LTLIBRARIES = libutils.la libplan.la libfold.la
EXTRA_DIST = \
    README.md \
    autogen.sh \
    build-aux/nvcc-wrapper.sh \
    src/api/libtutti.map \
    contrib/torch_tutti/.clang-tidy \
    contrib/bench/compare.py \
    contrib/bench/compare_torch.py \
    contrib/bench/contenders.py \
    contrib/bench/model.py \
    contrib/bench/plot.py \
    contrib/bench/run.sh \
    contrib/bench/table.py \
    contrib/bench/timer.c \
    contrib/bench/timer_bare.h \
    contrib/bench/timer_cuda.cu \
    contrib/bench/timer_torch.py \
    contrib/check.sh \
    contrib/common.sh \
    contrib/enter_host.sh \
    contrib/install_micromamba.py \
    contrib/network.sh \
    contrib/quickstart.sh \
    contrib/torch_tutti/csrc/allocator.cpp \
    contrib/torch_tutti/csrc/allocator.hpp \
    contrib/torch_tutti/csrc/backend.cpp \
    contrib/torch_tutti/csrc/backend.hpp \
    contrib/torch_tutti/csrc/call.cpp \
    contrib/torch_tutti/csrc/call.hpp \
    contrib/torch_tutti/csrc/collectives.cpp \
    contrib/torch_tutti/csrc/module.cpp \
    contrib/torch_tutti/csrc/python.cpp \
    contrib/torch_tutti/csrc/python.hpp \
    contrib/torch_tutti/csrc/team.cpp \
    contrib/torch_tutti/csrc/team.hpp \
    contrib/torch_tutti/csrc/watchdog.cpp \
    contrib/torch_tutti/csrc/watchdog.hpp \
    contrib/torch_tutti/csrc/work.cpp \
    contrib/torch_tutti/csrc/work.hpp \
    contrib/torch_tutti/pyproject.toml \
    contrib/torch_tutti/setup.py \
    contrib/torch_tutti/torch_tutti/__init__.py \
    contrib/torch_tutti/torch_tutti/_backend.py \
    contrib/torch_tutti/torch_tutti/_command.py \
    docs/allreduce.png \
    docs/api.md \
    docs/architecture.md \
    docs/clusters.md \
    docs/debugging.md \
    docs/formats.md \
    docs/gpu.md \
    docs/install.md \
    docs/migrating.md \
    docs/mpi.md \
    docs/performance.md \
    docs/pytorch.md \
    docs/scaling.md \
    docs/settings.md \
    docs/testing.md \
    examples/allreduce.c \
    examples/finetune.py \
    examples/survive.c \
    examples/team_lib.c

# ---- Parts without state, which the library, its modules and the command each link in ----

libutils_la_SOURCES = \
    src/utils/basics.h \
    src/utils/buffer.c \
    src/utils/buffer.h \
    src/utils/hmac.c \
    src/utils/hmac.h \
    src/utils/host/board.c \
    src/utils/host/board.h \
    src/utils/host/rings.c \
    src/utils/host/rings.h \
    src/utils/levels.c \
    src/utils/levels.h \
    src/utils/list.h \
    src/utils/messenger.c \
    src/utils/messenger.h \
    src/utils/placement.c \
    src/utils/placement.h \
    src/utils/socket.c \
    src/utils/socket.h \
    src/utils/text.c \
    src/utils/text.h \
    src/utils/types.c \
    src/utils/types.h

libplan_la_SOURCES = \
    src/plan/algorithms.c \
    src/plan/algorithms.def \
    src/plan/algorithms.h \
    src/plan/algorithms/bruck.c \
    src/plan/algorithms/chain.c \
    src/plan/algorithms/circulant.c \
    src/plan/algorithms/composed.c \
    src/plan/algorithms/direct.c \
    src/plan/algorithms/dissemination.c \
    src/plan/algorithms/double_tree.c \
    src/plan/algorithms/knomial.c \
    src/plan/algorithms/pairwise.c \
    src/plan/algorithms/recursive_doubling.c \
    src/plan/algorithms/ring.c \
    src/plan/collective.c \
    src/plan/collective.h \
    src/plan/cost.c \
    src/plan/cost.h \
    src/plan/executor.c \
    src/plan/executor.h \
    src/plan/hierarchy.c \
    src/plan/hierarchy.h \
    src/plan/plan.c \
    src/plan/plan.h \
    src/plan/verify.c \
    src/plan/verify.h

libfold_la_SOURCES = \
    src/utils/host/fold.c \
    src/utils/host/fold.h \
    src/utils/host/fold_kernels.c \
    src/utils/host/vector.h

if X86_64
noinst_LTLIBRARIES += libfold_avx2.la libfold_avx512.la
libfold_la_LIBADD = libfold_avx2.la libfold_avx512.la
libfold_avx2_la_SOURCES = src/utils/host/fold_kernels.c
libfold_avx2_la_CFLAGS = $(AM_CFLAGS) -DFOLD_FOR_AVX2 -mavx2 -mf16c
libfold_avx512_la_SOURCES = src/utils/host/fold_kernels.c
libfold_avx512_la_CFLAGS = $(AM_CFLAGS) -DFOLD_FOR_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
endif

# ---- The library ----

lib_LTLIBRARIES = lib/libtutti.la
lib_libtutti_la_SOURCES = \
    src/api/tutti_inspect.h \
    src/core/alloc.c \
    src/core/bell.c \
    src/core/bell.h \
    src/core/bootstrap/bootstrap.c \
    src/core/bootstrap/bootstrap.h \
    src/core/bootstrap/callback.c \
    src/core/bootstrap/card.c \
    src/core/bootstrap/card.h \
    src/core/bootstrap/door.c \
    src/core/bootstrap/door.h \
    src/core/bootstrap/host_probe.c \
    src/core/bootstrap/launcher.c \
    src/core/bootstrap/launcher.h \
    src/core/bootstrap/mesh.c \
    src/core/bootstrap/mesh.h \
    src/core/bootstrap/pmix.c \
    src/core/bootstrap/rendezvous.c \
    src/core/bootstrap/torch_store.c \
    src/core/capture.c \
    src/core/check.c \
    src/core/check.h \
    src/core/collectives.c \
    src/core/context.c \
    src/core/context.h \
    src/core/creation.c \
    src/core/deadline.c \
    src/core/device.c \
    src/core/device.h \
    src/core/diagnostics/dump.c \
    src/core/diagnostics/dump.h \
    src/core/diagnostics/event_log.c \
    src/core/diagnostics/event_log.h \
    src/core/diagnostics/observers.c \
    src/core/diagnostics/observers.h \
    src/core/diagnostics/recorder.c \
    src/core/diagnostics/recorder.h \
    src/core/diagnostics/trace.c \
    src/core/diagnostics/trace.h \
    src/core/engines.c \
    src/core/error.c \
    src/core/error.h \
    src/core/failure.c \
    src/core/inspect.c \
    src/core/job_libs.c \
    src/core/modules.c \
    src/core/modules.h \
    src/core/monitor/compare.c \
    src/core/monitor/fates.c \
    src/core/monitor/history.h \
    src/core/monitor/inquiry.c \
    src/core/monitor/internal.h \
    src/core/monitor/monitor.c \
    src/core/monitor/monitor.h \
    src/core/monitor/news.c \
    src/core/monitor/shrink.c \
    src/core/process.c \
    src/core/progress.c \
    src/core/request.c \
    src/core/request.h \
    src/core/running.h \
    src/core/score.c \
    src/core/score.h \
    src/core/services.c \
    src/core/services.h \
    src/core/settings.c \
    src/core/settings.h \
    src/core/signature.c \
    src/core/signature.h \
    src/core/submit.c \
    src/core/team.c \
    src/core/team.h \
    src/core/team_libs.c \
    src/core/topology.c \
    src/core/tune.c \
    src/core/tune.h \
    src/utils/host/heap.c \
    src/utils/host/heap.h \
    src/utils/host/memory.c \
    src/utils/host/memory.h
lib_libtutti_la_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CPPFLAGS) $(PMIX_CPPFLAGS)
lib_libtutti_la_LIBADD = libplan.la libfold.la libutils.la $(HWLOC_LIBS) -lm
# It has threads and exit handlers, so it is never unloaded.
lib_libtutti_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/src/api/libtutti.map -Wl,-z,nodelete
EXTRA_lib_libtutti_la_DEPENDENCIES = src/api/libtutti.map

if WITH_SHM
lib_libtutti_la_SOURCES += \
    src/team_lib/shm/exchange.c \
    src/team_lib/shm/inline.c \
    src/team_lib/shm/shm.c \
    src/team_lib/shm/shm.h \
    src/team_lib/shm/staging.c
endif

if WITH_HIER
lib_libtutti_la_SOURCES += \
    src/team_lib/hier/alltoall.c \
    src/team_lib/hier/blocks.c \
    src/team_lib/hier/hier.c \
    src/team_lib/hier/hier.h \
    src/team_lib/hier/offers.c \
    src/team_lib/hier/partials.c \
    src/team_lib/hier/pipeline.c \
    src/team_lib/hier/vectors.c
endif

# ---- Modules ----

moduledir = $(libdir)/tutti
module_LTLIBRARIES =
MODULE_FLAGS = -module -avoid-version -shared -export-symbols-regex '^tutti_team_lib$$'

# The library looks for modules in the folder "tutti" beside it, in the build tree too.
all-local: lib/libtutti.la
	$(AM_V_at)test -e lib/.libs/tutti || $(LN_S) . lib/.libs/tutti

if WITH_UCX
module_LTLIBRARIES += lib/tutti_ucx.la
lib_tutti_ucx_la_SOURCES = \
    src/team_lib/ucx/direct.c \
    src/team_lib/ucx/direct.h \
    src/team_lib/ucx/inbox.c \
    src/team_lib/ucx/inbox.h \
    src/team_lib/ucx/ucx.c \
    src/team_lib/ucx/worker.c \
    src/team_lib/ucx/worker.h
lib_tutti_ucx_la_CPPFLAGS = $(AM_CPPFLAGS) $(UCX_CPPFLAGS)
lib_tutti_ucx_la_LIBADD = libplan.la libutils.la $(UCX_LIBS)
lib_tutti_ucx_la_LDFLAGS = $(MODULE_FLAGS)
endif

if WITH_CUDA
module_LTLIBRARIES += lib/tutti_cuda.la
lib_tutti_cuda_la_SOURCES = \
    src/team_lib/cuda/cuda.c \
    src/team_lib/cuda/cuda.h \
    src/team_lib/cuda/direct.c \
    src/team_lib/cuda/exchange.c \
    src/team_lib/cuda/lane.c \
    src/team_lib/cuda/local.c \
    src/team_lib/cuda/mirror.c \
    src/team_lib/cuda/pairs.c \
    src/team_lib/cuda/pipeline.c \
    src/team_lib/cuda/run.c \
    src/team_lib/cuda/tasks.c \
    src/utils/cuda/kernels/formats.cuh \
    src/utils/cuda/kernels/tasks.cu \
    src/utils/cuda/kernels/tasks.h \
    src/utils/cuda/mappings.c \
    src/utils/cuda/memory.c \
    src/utils/cuda/memory.h \
    src/utils/cuda/pool.c \
    src/utils/cuda/pool.h \
    src/utils/cuda/probe.c \
    src/utils/cuda/table.c \
    src/utils/cuda/table.h
lib_tutti_cuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
lib_tutti_cuda_la_LIBADD = libplan.la libutils.la $(CUDA_LIBS)
lib_tutti_cuda_la_LDFLAGS = $(MODULE_FLAGS)
endif

if WITH_NCCL
module_LTLIBRARIES += lib/tutti_nccl.la
lib_tutti_nccl_la_SOURCES = src/team_lib/nccl/nccl.c
lib_tutti_nccl_la_CPPFLAGS = $(AM_CPPFLAGS) $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS)
lib_tutti_nccl_la_LIBADD = libutils.la $(CUDA_LIBS)
lib_tutti_nccl_la_LDFLAGS = $(MODULE_FLAGS)
endif

# NVCCFLAGS is the user's alone, so setting it loses none of these.
NVCC_COMMAND = $(NVCC) -I$(srcdir)/src -I$(srcdir)/src/api $(UCX_CPPFLAGS) -O3 -std=c++17 --fmad=false \
    --threads 0 $(NVCC_WERROR) $(NVCC_ARCH_FLAGS) $(NVCCFLAGS)

.cu.lo:
	$(AM_V_at)$(MKDIR_P) $(@D)
	$(AM_V_GEN)NVCC_COMMAND='$(NVCC_COMMAND)' $(LIBTOOL) $(AM_V_lt) --tag=CC --mode=compile \
	    $(SHELL) $(srcdir)/build-aux/nvcc-wrapper.sh -c $< -o $@

src/utils/cuda/kernels/tasks.lo: src/utils/cuda/kernels/tasks.h src/utils/cuda/kernels/formats.cuh \
    src/api/tutti_team_lib.h src/api/tutti.h

# ---- UCC's interface, in a folder of its own so that it never shadows a real UCC ----

if WITH_UCC_ABI
uccdir = $(libdir)/tutti/ucc
ucc_LTLIBRARIES = ucc/libucc.la
ucc_libucc_la_SOURCES = \
    contrib/ucc/abi.h \
    contrib/ucc/arguments.c \
    contrib/ucc/arguments.h \
    contrib/ucc/collective.c \
    contrib/ucc/context.c \
    contrib/ucc/library.c \
    contrib/ucc/unsupported.c
ucc_libucc_la_CPPFLAGS = -I$(srcdir)/src/api $(UCC_CPPFLAGS)
ucc_libucc_la_LIBADD = lib/libtutti.la
ucc_libucc_la_LDFLAGS = -version-info 1:0:0 -Wl,-rpath,'$$ORIGIN/../..'

# Installing it links it again, against the installed libtutti.
install_ucc = install-uccLTLIBRARIES
$(install_ucc): install-libLTLIBRARIES
endif

# ---- The command ----

bin_PROGRAMS = tutti
tutti_SOURCES = \
    src/tools/check.c \
    src/tools/check.h \
    src/tools/diagnose/diagnose.c \
    src/tools/diagnose/dumps.c \
    src/tools/diagnose/dumps.h \
    src/tools/diagnose/findings.c \
    src/tools/diagnose/findings.h \
    src/tools/diagnose/torch_export.c \
    src/tools/diagnose/torch_export.h \
    src/tools/info.c \
    src/tools/json.c \
    src/tools/json.h \
    src/tools/launch.c \
    src/tools/launch.h \
    src/tools/main.c \
    src/tools/mpirun.c \
    src/tools/perf/compare.c \
    src/tools/perf/fold_bench.c \
    src/tools/perf/links.c \
    src/tools/perf/perf.c \
    src/tools/perf/result.c \
    src/tools/perf/result.h \
    src/tools/perf/trial.c \
    src/tools/perf/trial.h \
    src/tools/plan.c \
    src/tools/run.c \
    src/tools/scores.c \
    src/tools/scores.h \
    src/tools/tool.c \
    src/tools/tool.h \
    src/tools/tune.c
tutti_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CPPFLAGS)
tutti_LDFLAGS = -Wl,-rpath,'$$ORIGIN/$(BIN_TO_LIB)'
tutti_LDADD = lib/libtutti.la libplan.la libutils.la $(HWLOC_LIBS) -lm

include test/Makefile.inc
