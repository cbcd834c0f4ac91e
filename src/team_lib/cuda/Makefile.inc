if WITH_CUDA
module_LTLIBRARIES += lib/tutti_cuda.la
lib_tutti_cuda_la_SOURCES = \
    src/team_lib/cuda/cuda.c \
    src/team_lib/cuda/cuda.h \
    src/team_lib/cuda/exchange.c \
    src/team_lib/cuda/fragment.c \
    src/team_lib/cuda/host_staged.c \
    src/team_lib/cuda/host_team.c \
    src/team_lib/cuda/leader.c \
    src/team_lib/cuda/pairs.c \
    src/team_lib/cuda/scratch.c \
    src/team_lib/cuda/services.c \
    src/team_lib/cuda/staged.c \
    src/team_lib/cuda/stream_order.c \
    src/team_lib/cuda/task.c \
    src/team_lib/cuda/work_items.c
lib_tutti_cuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
lib_tutti_cuda_la_LIBADD = libplan.la libcoll.la libutils.la $(CUDA_LIBS)
lib_tutti_cuda_la_LDFLAGS = $(MODULE_FLAGS)
endif
