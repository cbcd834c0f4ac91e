test_run_core_SOURCES += \
    test/unit/core/bootstrap.c \
    test/unit/core/fake_lib.c \
    test/unit/core/fake_lib.h \
    test/unit/core/lifecycle.c \
    test/unit/core/slots.c \
    test/unit/core/timers.c
test_run_core_LDFLAGS = -Wl,--wrap=clock_gettime
