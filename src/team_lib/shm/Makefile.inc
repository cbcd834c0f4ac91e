if WITH_SHM
lib_libtutti_la_SOURCES += \
    src/team_lib/shm/copy.c \
    src/team_lib/shm/copy.h \
    src/team_lib/shm/exchange.c \
    src/team_lib/shm/exchange.h \
    src/team_lib/shm/inline.c \
    src/team_lib/shm/publish.c \
    src/team_lib/shm/segment.c \
    src/team_lib/shm/segment.h \
    src/team_lib/shm/shm.c \
    src/team_lib/shm/shm.h \
    src/team_lib/shm/staging.c \
    src/team_lib/shm/staging.h \
    src/team_lib/shm/staging_ring.c \
    src/team_lib/shm/staging_ring.h \
    src/team_lib/shm/steps.c \
    src/team_lib/shm/steps.h \
    src/team_lib/shm/tuner.c \
    src/team_lib/shm/tuner.h \
    src/team_lib/shm/ways.c \
    src/team_lib/shm/ways.h
endif
