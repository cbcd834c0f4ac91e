if WITH_UCX
module_LTLIBRARIES += lib/tutti_ucx.la
lib_tutti_ucx_la_SOURCES = \
    src/team_lib/ucx/arrivals.c \
    src/team_lib/ucx/channel.c \
    src/team_lib/ucx/channel.h \
    src/team_lib/ucx/inbox.c \
    src/team_lib/ucx/inbox.h \
    src/team_lib/ucx/link.c \
    src/team_lib/ucx/link.h \
    src/team_lib/ucx/messages.c \
    src/team_lib/ucx/messages.h \
    src/team_lib/ucx/outbox.c \
    src/team_lib/ucx/peer.h \
    src/team_lib/ucx/rails.c \
    src/team_lib/ucx/rails.h \
    src/team_lib/ucx/reads.c \
    src/team_lib/ucx/reads.h \
    src/team_lib/ucx/ucx.c \
    src/team_lib/ucx/worker.c \
    src/team_lib/ucx/worker.h
lib_tutti_ucx_la_CPPFLAGS = $(AM_CPPFLAGS) $(UCX_CPPFLAGS)
lib_tutti_ucx_la_LIBADD = libtransport.la libplan.la libcoll.la libutils.la $(UCX_LIBS)
lib_tutti_ucx_la_LDFLAGS = $(PLUGIN_FLAGS) -export-symbols-regex '^(tutti_team_lib|ucm_set_global_opts)$$'
lib_tutti_ucx_la_SOURCES += \
    src/team_lib/ucx/setup/address_view.c \
    src/team_lib/ucx/setup/address_view.h \
    src/team_lib/ucx/setup/async_thread.c \
    src/team_lib/ucx/setup/async_thread.h \
    src/team_lib/ucx/setup/complaints.c \
    src/team_lib/ucx/setup/complaints.h \
    src/team_lib/ucx/setup/defaults.c \
    src/team_lib/ucx/setup/defaults.h \
    src/team_lib/ucx/setup/memory_hooks.c \
    src/team_lib/ucx/setup/rdma.c \
    src/team_lib/ucx/setup/rdma.h \
    src/team_lib/ucx/setup/reserve.c \
    src/team_lib/ucx/setup/reserve.h \
    src/team_lib/ucx/setup/sockets.c \
    src/team_lib/ucx/setup/sockets.h \
    src/team_lib/ucx/setup/versions.c \
    src/team_lib/ucx/setup/versions.h
endif
