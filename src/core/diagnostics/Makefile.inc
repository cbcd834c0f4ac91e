lib_libtutti_la_SOURCES += \
    src/core/diagnostics/dump.c \
    src/core/diagnostics/dump.h \
    src/core/diagnostics/event_log.c \
    src/core/diagnostics/event_log.h \
    src/core/diagnostics/incident.c \
    src/core/diagnostics/incident.h \
    src/core/diagnostics/meter.c \
    src/core/diagnostics/meter.h \
    src/core/diagnostics/present_stack.c \
    src/core/diagnostics/present_stack.h \
    src/core/diagnostics/recorder.c \
    src/core/diagnostics/recorder.h \
    src/core/diagnostics/trace.c \
    src/core/diagnostics/trace.h
