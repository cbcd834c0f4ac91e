if WITH_NCCL
# A library by itself, which the tests also link with their stand-in device.
noinst_LTLIBRARIES += libnccl_host.la
libnccl_host_la_SOURCES = \
    src/team_lib/nccl/algorithms.h \
    src/team_lib/nccl/auto.c \
    src/team_lib/nccl/communicator.c \
    src/team_lib/nccl/communicator.h \
    src/team_lib/nccl/connections.c \
    src/team_lib/nccl/connections.h \
    src/team_lib/nccl/exchange.c \
    src/team_lib/nccl/library.c \
    src/team_lib/nccl/library.h \
    src/team_lib/nccl/nccl.c \
    src/team_lib/nccl/pairing_limit.h \
    src/team_lib/nccl/replays.c \
    src/team_lib/nccl/replays.h \
    src/team_lib/nccl/search.c \
    src/team_lib/nccl/search.h \
    src/team_lib/nccl/warm_up.c \
    src/team_lib/nccl/warm_up.h
libnccl_host_la_CPPFLAGS = $(AM_CPPFLAGS) $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS)
NCCL_PARTS = libnccl_host.la libcoll.la libutils.la

module_LTLIBRARIES += lib/tutti_nccl.la
lib_tutti_nccl_la_SOURCES = src/team_lib/nccl/pairing_limit.c
lib_tutti_nccl_la_LIBADD = $(NCCL_PARTS) $(CUDA_LIBS)
lib_tutti_nccl_la_LDFLAGS = $(MODULE_FLAGS)
endif
