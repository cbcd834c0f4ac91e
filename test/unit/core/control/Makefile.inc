test_run_core_SOURCES += \
    test/unit/core/control/doorbell.c \
    test/unit/core/control/fake_job.c \
    test/unit/core/control/fake_job.h \
    test/unit/core/control/monitor.c \
    test/unit/core/control/peers.c \
    test/unit/core/control/stall.c
