lib_libtutti_la_SOURCES += \
    src/core/context/context.h \
    src/core/context/error.c \
    src/core/context/error.h \
    src/core/context/settings.c \
    src/core/context/settings.h
