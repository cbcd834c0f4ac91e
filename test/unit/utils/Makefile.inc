test_run_unit_SOURCES += \
    test/unit/utils/compress.c \
    test/unit/utils/hash_table.c \
    test/unit/utils/reduce.c \
    test/unit/utils/shortage.c \
    test/unit/utils/text.c
