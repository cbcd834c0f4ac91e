lib_libtutti_la_SOURCES += \
    src/core/progress/doorbell.c \
    src/core/progress/doorbell.h \
    src/core/progress/progress.c
