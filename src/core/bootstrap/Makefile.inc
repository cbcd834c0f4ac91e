lib_libtutti_la_SOURCES += \
    src/core/bootstrap/bootstrap.c \
    src/core/bootstrap/bootstrap.h \
    src/core/bootstrap/callback.c \
    src/core/bootstrap/callback.h \
    src/core/bootstrap/exchange.c \
    src/core/bootstrap/exchange.h \
    src/core/bootstrap/first_rail.c \
    src/core/bootstrap/first_rail.h \
    src/core/bootstrap/host_probe.c \
    src/core/bootstrap/host_probe.h \
    src/core/bootstrap/launcher.c \
    src/core/bootstrap/launcher.h \
    src/core/bootstrap/pmix.c \
    src/core/bootstrap/rail_probe.c \
    src/core/bootstrap/rail_probe.h \
    src/core/bootstrap/rails.c \
    src/core/bootstrap/rails.h \
    src/core/bootstrap/rendezvous.c \
    src/core/bootstrap/rendezvous.h \
    src/core/bootstrap/torch_store.c
