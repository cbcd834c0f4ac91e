test_run_unit_SOURCES += \
    test/unit/transport/fake_channel.c \
    test/unit/transport/fake_channel.h \
    test/unit/transport/match.c \
    test/unit/transport/p2p.c \
    test/unit/transport/shm_queue.c
