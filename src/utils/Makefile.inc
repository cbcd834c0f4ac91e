noinst_LTLIBRARIES += libutils.la libreduce.la
libutils_la_SOURCES = \
    src/utils/assertion.c \
    src/utils/assertion.h \
    src/utils/basics.h \
    src/utils/buffer.c \
    src/utils/buffer.h \
    src/utils/caller.h \
    src/utils/cancellation.h \
    src/utils/cgroup.c \
    src/utils/cgroup.h \
    src/utils/compression.h \
    src/utils/float_modes.h \
    src/utils/hash_table.c \
    src/utils/hash_table.h \
    src/utils/hmac.c \
    src/utils/hmac.h \
    src/utils/launchers.c \
    src/utils/launchers.h \
    src/utils/list.h \
    src/utils/loaded.c \
    src/utils/loaded.h \
    src/utils/lock.h \
    src/utils/nic.c \
    src/utils/nic.h \
    src/utils/reason.h \
    src/utils/shared_file.c \
    src/utils/shared_file.h \
    src/utils/shared_table.c \
    src/utils/shared_table.h \
    src/utils/shortage.c \
    src/utils/shortage.h \
    src/utils/socket.c \
    src/utils/socket.h \
    src/utils/standard_streams.c \
    src/utils/standard_streams.h \
    src/utils/text.c \
    src/utils/text.h \
    src/utils/thread.c \
    src/utils/thread.h \
    src/utils/writer.c \
    src/utils/writer.h \
    src/utils/types.c \
    src/utils/types.h

REDUCE_KERNELS = src/utils/reduce/compress.c src/utils/reduce/kernels.c
libreduce_la_SOURCES = \
    $(REDUCE_KERNELS) \
    src/utils/reduce/instruction_set.h \
    src/utils/reduce/reduce.c \
    src/utils/reduce/reduce.h \
    src/utils/reduce/vector.h

if X86_64
noinst_LTLIBRARIES += libreduce_avx2.la libreduce_avx512.la
libreduce_la_LIBADD = libreduce_avx2.la libreduce_avx512.la
libreduce_avx2_la_SOURCES = $(REDUCE_KERNELS)
libreduce_avx2_la_CFLAGS = $(AM_CFLAGS) -DREDUCE_FOR_AVX2 -mavx2 -mf16c
libreduce_avx512_la_SOURCES = $(REDUCE_KERNELS)
libreduce_avx512_la_CFLAGS = $(AM_CFLAGS) -DREDUCE_FOR_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
endif

if WITH_CUDA
libcuda_host_la_SOURCES += \
    src/utils/cuda/graph.h \
    src/utils/cuda/table.c \
    src/utils/cuda/table.h
CUDA_KERNELS += src/utils/cuda/kernels/work.cu
CUDA_KERNEL_INCLUDES += \
    src/utils/compression.h \
    src/utils/cuda/kernels/compression.cuh \
    src/utils/cuda/kernels/device.cuh \
    src/utils/cuda/kernels/formats.cuh \
    src/utils/cuda/kernels/vectors.cuh \
    src/utils/cuda/kernels/work.h \
    src/utils/cuda/kernels/work_items.cuh
endif
