lib_libtutti_la_SOURCES += \
    src/core/membership/agree.c \
    src/core/membership/calls.c \
    src/core/membership/creation.c \
    src/core/membership/creation.h \
    src/core/membership/exchanges.c \
    src/core/membership/graph_team.c \
    src/core/membership/lifetime.c \
    src/core/membership/members.c \
    src/core/membership/membership.h \
    src/core/membership/world.c
