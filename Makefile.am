# The flags and rules that all parts share. Each part lists its files in its own Makefile.inc.

ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h $(OLD_GLIBC_CPPFLAGS) -I$(srcdir)/src -I$(srcdir)/src/api
# Fusing a multiplication into an addition would change the bits of a reduction.
AM_CFLAGS = -std=gnu11 -ffp-contract=off -fno-semantic-interposition -pthread \
    -Wall -Wextra -Wshadow -Wformat -Wvla -Wstrict-prototypes -Wmissing-prototypes $(WERROR)

dist_doc_DATA = LICENSE
EXTRA_DIST = README.md autogen.sh build-aux/nvcc-wrapper.sh build-aux/old_glibc.h
# What contrib/check.sh reads.
EXTRA_DIST += .ci/run .clang-format .clang-tidy mypy.ini ruff.toml

# Parts without state, which the library, its modules and the command each link in.
noinst_LTLIBRARIES =
PARTS = libtransport.la libplan.la libcoll.la libreduce.la libutils.la

lib_LTLIBRARIES = lib/libtutti.la
lib_libtutti_la_SOURCES =
lib_libtutti_la_CPPFLAGS = $(AM_CPPFLAGS) $(HWLOC_CPPFLAGS) $(PMIX_CPPFLAGS)
lib_libtutti_la_LIBADD = $(PARTS) $(HWLOC_LIBS) -lm
# Libtool's current:revision:age. A release that adds to the interface raises current and age
# together, which keeps the soname libtutti.so.0. No release removes anything.
LIBRARY_VERSION = 1:0:1
# The library has threads and exit handlers, so it is never unloaded.
lib_libtutti_la_LDFLAGS = -version-info $(LIBRARY_VERSION) -Wl,-z,nodelete \
    -Wl,--version-script=$(srcdir)/src/api/libtutti.map
EXTRA_lib_libtutti_la_DEPENDENCIES = src/api/libtutti.map

moduledir = $(libdir)/tutti
module_LTLIBRARIES =
PLUGIN_FLAGS = -module -avoid-version -shared
MODULE_FLAGS = $(PLUGIN_FLAGS) -export-symbols-regex '^tutti_team_lib$$'

# The library looks for modules in the folder "tutti" beside it, in the build tree too.
all-local: lib/libtutti.la
	$(AM_V_at)test -e lib/.libs/tutti || $(LN_S) . lib/.libs/tutti

# NVCCFLAGS is the user's alone, so setting it loses none of these.
NVCC_COMMAND = $(NVCC) -I$(srcdir)/src -I$(srcdir)/src/api $(UCX_CPPFLAGS) -O3 -std=c++17 --fmad=false \
    --threads 0 $(NVCC_WERROR) $(NVCC_ARCH_FLAGS) $(NVCCFLAGS)

# The .cu files of the cuda team library, and the headers that they include.
CUDA_KERNELS =
CUDA_KERNEL_INCLUDES = src/api/tutti.h src/api/tutti_team_lib.h
$(CUDA_KERNELS:.cu=.lo): $(CUDA_KERNEL_INCLUDES)

.cu.lo:
	$(AM_V_at)$(MKDIR_P) $(@D)
	$(AM_V_GEN)NVCC_COMMAND='$(NVCC_COMMAND)' $(LIBTOOL) $(AM_V_lt) --tag=CC --mode=compile \
	    $(SHELL) $(srcdir)/build-aux/nvcc-wrapper.sh -c $< -o $@

include src/team_lib/shm/Makefile.inc
include src/team_lib/ucx/Makefile.inc
include src/team_lib/hier/Makefile.inc
include src/team_lib/cuda/Makefile.inc
include src/team_lib/nccl/Makefile.inc
include src/core/context/Makefile.inc
include src/core/select/Makefile.inc
include src/core/diagnostics/Makefile.inc
include src/core/control/Makefile.inc
include src/core/bootstrap/Makefile.inc
include src/core/progress/Makefile.inc
include src/core/team/Makefile.inc
include src/core/request/Makefile.inc
include src/core/membership/Makefile.inc
include src/core/component/Makefile.inc
include src/core/job/Makefile.inc
include src/api/Makefile.inc
include src/coll/Makefile.inc
include src/plan/Makefile.inc
include src/transport/Makefile.inc
include src/memory/Makefile.inc
include src/utils/Makefile.inc
include src/tools/Makefile.inc
include contrib/Makefile.inc
include docs/Makefile.inc
include examples/Makefile.inc
include packaging/Makefile.inc
include test/Makefile.inc
