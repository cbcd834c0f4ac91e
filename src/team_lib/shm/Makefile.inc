if WITH_SHM
lib_libtutti_la_SOURCES += \
    src/team_lib/shm/copy.c \
    src/team_lib/shm/copy.h \
    src/team_lib/shm/exchange.c \
    src/team_lib/shm/inline.c \
    src/team_lib/shm/segment.c \
    src/team_lib/shm/segment.h \
    src/team_lib/shm/shm.c \
    src/team_lib/shm/shm.h \
    src/team_lib/shm/staging.c \
    src/team_lib/shm/staging.h
endif
