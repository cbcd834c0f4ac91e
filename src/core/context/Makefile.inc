lib_libtutti_la_SOURCES += \
    src/core/context/clock.c \
    src/core/context/clock.h \
    src/core/context/context.c \
    src/core/context/context.h \
    src/core/context/error.c \
    src/core/context/error.h \
    src/core/context/history.h \
    src/core/context/memories.c \
    src/core/context/memories.h \
    src/core/context/peers.c \
    src/core/context/peers.h \
    src/core/context/quarantine.c \
    src/core/context/quarantine.h \
    src/core/context/setting_table.c \
    src/core/context/settings.c \
    src/core/context/settings.h \
    src/core/context/team_state.c \
    src/core/context/team_state.h
