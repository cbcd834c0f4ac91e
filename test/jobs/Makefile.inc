test_run_jobs_SOURCES += \
    test/jobs/addresses.c \
    test/jobs/arguments.c \
    test/jobs/conformance.c \
    test/jobs/failures.c \
    test/jobs/hierarchy.c \
    test/jobs/hosts.c \
    test/jobs/in_flight.c \
    test/jobs/injection.c \
    test/jobs/large_calls.c \
    test/jobs/large_hosts.c \
    test/jobs/limits.c \
    test/jobs/meeting.c \
    test/jobs/mismatches.c \
    test/jobs/networks.h \
    test/jobs/rails.c \
    test/jobs/random.c \
    test/jobs/records.c \
    test/jobs/requests.c \
    test/jobs/results.c \
    test/jobs/shared_memory.c \
    test/jobs/shrink.c \
    test/jobs/stand_in_device.c \
    test/jobs/startup.c \
    test/jobs/suspension.c \
    test/jobs/teams.c \
    test/jobs/tickets.h \
    test/jobs/wires.c
