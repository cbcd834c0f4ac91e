if WITH_HIER
test_run_core_SOURCES += \
    test/unit/team_lib/hier_pool.c
endif

if WITH_SHM
test_run_core_SOURCES += \
    test/unit/team_lib/shm_copy.c \
    test/unit/team_lib/shm_steps.c \
    test/unit/team_lib/shm_tuner.c
endif

# A program of its own, since linking UCX changes a process.
if WITH_UCX
if HAVE_CMOCKA
check_PROGRAMS += test/run_ucx
endif
test_run_ucx_SOURCES = \
    src/team_lib/ucx/setup/address_view.c \
    src/team_lib/ucx/setup/async_thread.c \
    src/team_lib/ucx/setup/complaints.c \
    src/team_lib/ucx/setup/defaults.c \
    src/team_lib/ucx/setup/rdma.c \
    src/team_lib/ucx/setup/reserve.c \
    src/team_lib/ucx/setup/versions.c \
    src/team_lib/ucx/worker.c \
    test/unit/main.c \
    test/unit/team_lib/ucx_worker.c
test_run_ucx_CPPFLAGS = $(test_run_unit_CPPFLAGS) $(UCX_CPPFLAGS)
test_run_ucx_LDADD = libutils.la $(UCX_LIBS) $(CMOCKA_LIBS)
endif
