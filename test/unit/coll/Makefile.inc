test_run_unit_SOURCES += \
    test/unit/coll/placement.c \
    test/unit/coll/reduction.c
