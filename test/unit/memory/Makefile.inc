test_run_core_SOURCES += \
    test/unit/memory/heap.c \
    test/unit/memory/ranges.c
