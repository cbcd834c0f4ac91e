lib_libtutti_la_SOURCES += \
    src/core/progress/callbacks.c \
    src/core/progress/doorbell.c \
    src/core/progress/doorbell.h \
    src/core/progress/doorbell_page.c \
    src/core/progress/doorbell_page.h \
    src/core/progress/progress.c \
    src/core/progress/progress.h \
    src/core/progress/timers.c \
    src/core/progress/timers.h \
    src/core/progress/wait.c
