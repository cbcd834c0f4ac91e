lib_libtutti_la_SOURCES += \
    src/core/job/admission.h \
    src/core/job/background.c \
    src/core/job/background.h \
    src/core/job/init.c \
    src/core/job/inspect.c \
    src/core/job/introduction/acquaintances.c \
    src/core/job/introduction/acquaintances.h \
    src/core/job/introduction/cards.c \
    src/core/job/introduction/cards.h \
    src/core/job/introduction/introduction.c \
    src/core/job/introduction/introduction.h \
    src/core/job/introduction/listening.c \
    src/core/job/introduction/listening.h \
    src/core/job/introduction/loans.c \
    src/core/job/introduction/loans.h \
    src/core/job/newcomer.c \
    src/core/job/process.c \
    src/core/job/process.h \
    src/core/job/respawn.c \
    src/core/job/respawn.h \
    src/core/job/sponsor.c \
    src/core/job/topology.c \
    src/core/job/topology.h \
    src/core/job/welcome.c \
    src/core/job/welcome.h
