noinst_LTLIBRARIES += libtransport.la
libtransport_la_SOURCES = \
    src/transport/p2p.c \
    src/transport/p2p.h \
    src/transport/shm_queue.c \
    src/transport/shm_queue.h
