lib_libtutti_la_SOURCES += \
    src/core/team/queries.c \
    src/core/team/team.c \
    src/core/team/team.h \
    src/core/team/team_libs.c
