# It compiles the control plane itself, with safeguards that can be taken out, and counts its memory.
check_PROGRAMS += test/run_simulator
test_run_simulator_SOURCES = \
    $(CONTROL_PROTOCOL) \
    test/simulator/audit.c \
    test/simulator/audit.h \
    test/simulator/calls.c \
    test/simulator/calls.h \
    test/simulator/checks.c \
    test/simulator/checks.h \
    test/simulator/events.c \
    test/simulator/events.h \
    test/simulator/faults.c \
    test/simulator/faults.h \
    test/simulator/ledger.c \
    test/simulator/ledger.h \
    test/simulator/main.c \
    test/simulator/memory.c \
    test/simulator/memory.h \
    test/simulator/network.c \
    test/simulator/network.h \
    test/simulator/newcomers.c \
    test/simulator/newcomers.h \
    test/simulator/process.c \
    test/simulator/process.h \
    test/simulator/programs.h \
    test/simulator/run.c \
    test/simulator/run.h \
    test/simulator/safeguards.c \
    test/simulator/safeguards.h \
    test/simulator/scale.c \
    test/simulator/scale.h \
    test/simulator/scenarios.c \
    test/simulator/scenarios.h \
    test/simulator/surveys.c \
    test/simulator/surveys.h \
    test/simulator/tracing.c \
    test/simulator/tracing.h \
    test/simulator/trainer.c \
    test/simulator/waiter.c
test_run_simulator_CPPFLAGS = $(TEST_CPPFLAGS) -DCONTROL_SIMULATED
test_run_simulator_LDADD = libcoll.la libutils.la -lm
test_run_simulator_LDFLAGS = -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free
