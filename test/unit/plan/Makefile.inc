test_run_unit_SOURCES += \
    test/unit/plan/plans.c
