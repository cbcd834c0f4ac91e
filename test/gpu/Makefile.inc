if WITH_CUDA
test_run_jobs_SOURCES += \
    test/gpu/cuda.c \
    test/gpu/cuda_streams.c \
    test/gpu/gpu.h
test_run_jobs_CPPFLAGS += $(CUDA_CPPFLAGS)
test_run_jobs_LDADD += $(CUDA_LIBS)
endif
