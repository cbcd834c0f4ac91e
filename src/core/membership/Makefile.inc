lib_libtutti_la_SOURCES += \
    src/core/membership/creation.c
