if WITH_HIER
lib_libtutti_la_SOURCES += \
    src/team_lib/hier/alltoall.c \
    src/team_lib/hier/blocks.c \
    src/team_lib/hier/blocks.h \
    src/team_lib/hier/candidates.c \
    src/team_lib/hier/hier.c \
    src/team_lib/hier/hier.h \
    src/team_lib/hier/local.c \
    src/team_lib/hier/pipeline.c \
    src/team_lib/hier/pool.c \
    src/team_lib/hier/rooted_blocks.c \
    src/team_lib/hier/schedule.c \
    src/team_lib/hier/services.c \
    src/team_lib/hier/split_blocks.c \
    src/team_lib/hier/vectors.c
endif
