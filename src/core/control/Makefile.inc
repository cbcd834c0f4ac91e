lib_libtutti_la_SOURCES += \
    src/core/control/agreement.c \
    src/core/control/compare.c \
    src/core/control/detector.c \
    src/core/control/failure.c \
    src/core/control/failure.h \
    src/core/control/handshake.c \
    src/core/control/handshake.h \
    src/core/control/interfaces.c \
    src/core/control/interfaces.h \
    src/core/control/internal.h \
    src/core/control/messages.c \
    src/core/control/monitor.c \
    src/core/control/monitor.h \
    src/core/control/overlay.c \
    src/core/control/overlay.h \
    src/core/control/process_info.c \
    src/core/control/process_info.h \
    src/core/control/stall.c
