if WITH_CUDA
GPU_TESTS = \
    test/gpu/cuda.c \
    test/gpu/cuda_connecting.c \
    test/gpu/cuda_enqueuing.c \
    test/gpu/cuda_executor.c \
    test/gpu/cuda_growth.c \
    test/gpu/cuda_kernel_failures.c \
    test/gpu/cuda_kernels.c \
    test/gpu/cuda_lazy.c \
    test/gpu/cuda_memory.c \
    test/gpu/cuda_orders.c \
    test/gpu/cuda_plans.c \
    test/gpu/cuda_probe.c \
    test/gpu/cuda_requests.c \
    test/gpu/cuda_rules.c \
    test/gpu/cuda_scales.c \
    test/gpu/cuda_staging.c \
    test/gpu/cuda_streams.c \
    test/gpu/gpu.h \
    test/gpu/kernels.h \
    test/gpu/nccl.c \
    test/gpu/nccl_failures.c \
    test/gpu/nccl_graphs.c \
    test/gpu/nccl_ranks.h \
    test/gpu/nccl_streams.c
test_run_jobs_SOURCES += $(GPU_TESTS)
test_run_jobs_CPPFLAGS += $(CUDA_CPPFLAGS)
test_run_jobs_LDADD += $(CUDA_LIBS)

# Without -rpath, libtool makes no shared object of a library that is not installed.
check_LTLIBRARIES += test/gpu/tutti_nesting.la
EXTRA_test_run_jobs_DEPENDENCIES += test/gpu/tutti_nesting.la
test_gpu_tutti_nesting_la_SOURCES = test/gpu/nesting_lib.c
test_gpu_tutti_nesting_la_LDFLAGS = $(MODULE_FLAGS) -rpath $(moduledir)
endif
