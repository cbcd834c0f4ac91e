noinst_LTLIBRARIES += libtransport.la
libtransport_la_SOURCES = \
    src/transport/in_place.c \
    src/transport/in_place.h \
    src/transport/internal.h \
    src/transport/loopback.c \
    src/transport/loopback.h \
    src/transport/match.c \
    src/transport/match.h \
    src/transport/operation.c \
    src/transport/operation.h \
    src/transport/p2p.c \
    src/transport/p2p.h \
    src/transport/peers.c \
    src/transport/peers.h \
    src/transport/protocol.h \
    src/transport/receive.c \
    src/transport/remote.c \
    src/transport/remote.h \
    src/transport/ring_pool.c \
    src/transport/ring_pool.h \
    src/transport/send.c \
    src/transport/shm_peer.h \
    src/transport/shm_queue.c \
    src/transport/shm_queue.h \
    src/transport/shm_reader.c \
    src/transport/shm_writer.c
