test_run_unit_SOURCES += \
    test/unit/utils/reduce.c \
    test/unit/utils/text.c
