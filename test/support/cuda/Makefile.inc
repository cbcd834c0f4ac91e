# The stand-in device, and test/run_stand_in, which runs the tests of test/gpu on it. The library
# finds its modules beside itself, so it is linked once more, in this folder, from the same objects.
# Without -rpath, libtool makes no shared object of a library that is not installed.
if WITH_CUDA
check_LTLIBRARIES += test/support/cuda/libcuda.la
test_support_cuda_libcuda_la_SOURCES = \
    test/support/cuda/blocks.c \
    test/support/cuda/capture.c \
    test/support/cuda/devices.c \
    test/support/cuda/driver.c \
    test/support/cuda/events.c \
    test/support/cuda/graphs.c \
    test/support/cuda/internal.h \
    test/support/cuda/kernels.c \
    test/support/cuda/ledger.c \
    test/support/cuda/memory.c \
    test/support/cuda/operations.c \
    test/support/cuda/process.c \
    test/support/cuda/stand_in.h \
    test/support/cuda/streams.c
test_support_cuda_libcuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
test_support_cuda_libcuda_la_LDFLAGS = -version-info 1:0:0 -rpath $(libdir)

check_LTLIBRARIES += test/support/cuda/libnvidia-ml.la
test_support_cuda_libnvidia_ml_la_SOURCES = test/support/cuda/nvml.c
test_support_cuda_libnvidia_ml_la_LDFLAGS = -version-info 1:0:0 -rpath $(libdir)

check_LTLIBRARIES += test/support/cuda/libtutti.la
test_support_cuda_libtutti_la_SOURCES =
test_support_cuda_libtutti_la_LIBADD = $(lib_libtutti_la_OBJECTS) $(lib_libtutti_la_LIBADD)
test_support_cuda_libtutti_la_DEPENDENCIES = $(lib_libtutti_la_OBJECTS) $(PARTS)
test_support_cuda_libtutti_la_LDFLAGS = $(lib_libtutti_la_LDFLAGS) -rpath $(libdir)

check_LTLIBRARIES += test/support/cuda/tutti_cuda.la
STAND_IN_MODULES = test/support/cuda/tutti_cuda.la
STAND_IN_KERNELS = $(CUDA_KERNELS:.cu=_on_host.lo)
STAND_IN_INCLUDES = \
    test/support/cuda/include/builtins.cuh \
    test/support/cuda/include/utils/cuda/kernels/device.cuh \
    test/support/cuda/stand_in.h
test_support_cuda_tutti_cuda_la_SOURCES = test/support/cuda/staging_limit.c $(STAND_IN_INCLUDES)
test_support_cuda_tutti_cuda_la_LIBADD = \
    $(STAND_IN_KERNELS) $(CUDA_PARTS) test/support/cuda/libcuda.la -lstdc++ -lm
test_support_cuda_tutti_cuda_la_LDFLAGS = $(MODULE_FLAGS) -rpath $(moduledir)

if WITH_NCCL
check_LTLIBRARIES += test/support/cuda/tutti_nccl.la
STAND_IN_MODULES += test/support/cuda/tutti_nccl.la
test_support_cuda_tutti_nccl_la_SOURCES = test/support/nccl/pairing_limit.c
test_support_cuda_tutti_nccl_la_LIBADD = $(NCCL_PARTS) test/support/cuda/libcuda.la
test_support_cuda_tutti_nccl_la_LDFLAGS = $(MODULE_FLAGS) -rpath $(moduledir)
endif

if WITH_UCX
STAND_IN_MODULES += lib/tutti_ucx.la
endif

# They take the places of the system's libraries of those names.
STAND_IN_LIBS = test/support/cuda/libcuda.la test/support/cuda/libnvidia-ml.la

check_PROGRAMS += test/run_stand_in
test_run_stand_in_SOURCES = $(HARNESS) $(GPU_TESTS)
test_run_stand_in_CPPFLAGS = $(test_run_jobs_CPPFLAGS) -DON_STAND_IN=1
test_run_stand_in_LDADD = \
    test/support/cuda/libtutti.la $(STAND_IN_LIBS) libplan.la libcoll.la libutils.la -lm
test_run_stand_in_LDFLAGS = -no-install -Wl,--no-as-needed
EXTRA_test_run_stand_in_DEPENDENCIES = test/support/cuda/.libs/tutti test/gpu/tutti_nesting.la

test/support/cuda/.libs/tutti: $(STAND_IN_MODULES)
	$(AM_V_GEN)rm -rf $@ && $(MKDIR_P) $@ && cd $@ && \
	    $(LN_S) ../tutti_cuda.so ../tutti_nccl.so ../../../../../lib/.libs/tutti_ucx.so .

$(STAND_IN_KERNELS): $(CUDA_KERNEL_INCLUDES) $(STAND_IN_INCLUDES)
endif

# A misaligned access, which a GPU does not allow, traps.
SUFFIXES = .cu _on_host.lo
.cu_on_host.lo:
	$(AM_V_at)$(MKDIR_P) $(@D)
	$(AM_V_GEN)$(LIBTOOL) $(AM_V_lt) --tag=CC --mode=compile $(CXX) -x c++ -std=c++17 -O2 -g1 \
	    -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error \
	    -I$(srcdir)/test/support/cuda/include -I$(srcdir)/test/support/cuda -I$(srcdir)/src \
	    -I$(srcdir)/src/api $(CUDA_CPPFLAGS) -include builtins.cuh $(CXXFLAGS) -c $< -o $@
