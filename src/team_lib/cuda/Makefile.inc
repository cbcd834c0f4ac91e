if WITH_CUDA
# The host's side is a library by itself, which the tests also link with their stand-in device.
noinst_LTLIBRARIES += libcuda_host.la
libcuda_host_la_SOURCES = \
    src/team_lib/cuda/arena/arena.c \
    src/team_lib/cuda/arena/arena.h \
    src/team_lib/cuda/arena/buffers.c \
    src/team_lib/cuda/arena/connect.c \
    src/team_lib/cuda/arena/launcher.c \
    src/team_lib/cuda/arena/routes.c \
    src/team_lib/cuda/arena/starter.c \
    src/team_lib/cuda/cuda.c \
    src/team_lib/cuda/cuda.h \
    src/team_lib/cuda/delegated.c \
    src/team_lib/cuda/exchange.c \
    src/team_lib/cuda/fragment.c \
    src/team_lib/cuda/host_staged.c \
    src/team_lib/cuda/host_team.c \
    src/team_lib/cuda/leader.c \
    src/team_lib/cuda/pairs.c \
    src/team_lib/cuda/queues.c \
    src/team_lib/cuda/rounds.c \
    src/team_lib/cuda/scale.c \
    src/team_lib/cuda/scratch.c \
    src/team_lib/cuda/services.c \
    src/team_lib/cuda/staged.c \
    src/team_lib/cuda/staging_limit.h \
    src/team_lib/cuda/stream_order.c \
    src/team_lib/cuda/task.c \
    src/team_lib/cuda/work_items.c
libcuda_host_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
CUDA_KERNELS += src/team_lib/cuda/arena/collectives.cu src/team_lib/cuda/arena/transfers.cu
CUDA_KERNEL_INCLUDES += \
    src/team_lib/cuda/arena/block.cuh \
    src/team_lib/cuda/arena/lane.cuh \
    src/team_lib/cuda/arena/packets.cuh \
    src/team_lib/cuda/arena/protocol.h \
    src/team_lib/cuda/arena/reducers.cuh \
    src/team_lib/cuda/arena/rounds.cuh \
    src/team_lib/cuda/arena/tiles.cuh
CUDA_PARTS = libcuda_host.la libplan.la libcoll.la libutils.la

module_LTLIBRARIES += lib/tutti_cuda.la
lib_tutti_cuda_la_SOURCES = src/team_lib/cuda/staging_limit.c $(CUDA_KERNELS) $(CUDA_KERNEL_INCLUDES)
lib_tutti_cuda_la_LIBADD = $(CUDA_PARTS) $(CUDA_LIBS)
lib_tutti_cuda_la_LDFLAGS = $(MODULE_FLAGS)
endif
