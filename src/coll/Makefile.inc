noinst_LTLIBRARIES += libcoll.la
libcoll_la_SOURCES = \
    src/coll/placement.c \
    src/coll/placement.h \
    src/coll/signature.c \
    src/coll/signature.h \
    src/coll/subgroups.c \
    src/coll/subgroups.h \
    src/coll/traits.c \
    src/coll/traits.h
