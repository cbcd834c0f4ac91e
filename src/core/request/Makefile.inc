lib_libtutti_la_SOURCES += \
    src/core/request/alloc.c \
    src/core/request/capture.c \
    src/core/request/check.c \
    src/core/request/check.h \
    src/core/request/collectives.c \
    src/core/request/deadline.c \
    src/core/request/device.c \
    src/core/request/device.h \
    src/core/request/engines.c \
    src/core/request/request.c \
    src/core/request/request.h \
    src/core/request/running.h \
    src/core/request/submit.c
