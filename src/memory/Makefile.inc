lib_libtutti_la_SOURCES += \
    src/memory/host/heap.c \
    src/memory/host/heap.h \
    src/memory/host/memory.c \
    src/memory/host/memory.h \
    src/memory/host/ranges.c \
    src/memory/host/ranges.h \
    src/memory/host/windows.c \
    src/memory/host/windows.h

if WITH_CUDA
libcuda_host_la_SOURCES += \
    src/memory/cuda/allocations.c \
    src/memory/cuda/driver.c \
    src/memory/cuda/executor.c \
    src/memory/cuda/exports.c \
    src/memory/cuda/janitor.c \
    src/memory/cuda/janitor.h \
    src/memory/cuda/mappings.c \
    src/memory/cuda/memory.c \
    src/memory/cuda/memory.h \
    src/memory/cuda/notice.h \
    src/memory/cuda/pool.c \
    src/memory/cuda/pool.h \
    src/memory/cuda/probe.c \
    src/memory/cuda/relay.c \
    src/memory/cuda/relay.h
endif
