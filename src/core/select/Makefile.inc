lib_libtutti_la_SOURCES += \
    src/core/select/launchers.c \
    src/core/select/network.c \
    src/core/select/network.h \
    src/core/select/score.c \
    src/core/select/score.h \
    src/core/select/selector.c \
    src/core/select/selector.h \
    src/core/select/tune.c \
    src/core/select/tune.h
