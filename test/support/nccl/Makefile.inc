# The stand-in for NCCL, which test/run_stand_in is linked with.
if WITH_CUDA
if WITH_NCCL
check_LTLIBRARIES += test/support/nccl/libnccl.la
STAND_IN_LIBS += test/support/nccl/libnccl.la
test_support_nccl_libnccl_la_SOURCES = \
    test/support/nccl/calls.c \
    test/support/nccl/communicators.c \
    test/support/nccl/internal.h
test_support_nccl_libnccl_la_CPPFLAGS = $(AM_CPPFLAGS) $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS)
test_support_nccl_libnccl_la_LIBADD = test/support/cuda/libcuda.la libreduce.la libutils.la -lm
test_support_nccl_libnccl_la_LDFLAGS = \
    -version-info 2:0:0 -rpath $(libdir) -export-symbols-regex '^nccl'
endif
endif
