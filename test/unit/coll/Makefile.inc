test_run_unit_SOURCES += \
    test/unit/coll/placement.c
