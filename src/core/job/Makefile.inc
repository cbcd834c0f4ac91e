lib_libtutti_la_SOURCES += \
    src/core/job/background.c \
    src/core/job/background.h \
    src/core/job/init.c \
    src/core/job/inspect.c \
    src/core/job/process.c \
    src/core/job/process.h \
    src/core/job/topology.c \
    src/core/job/topology.h
