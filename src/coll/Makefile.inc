noinst_LTLIBRARIES += libcoll.la
libcoll_la_SOURCES = \
    src/coll/fragments.h \
    src/coll/placement.c \
    src/coll/placement.h \
    src/coll/reduction.c \
    src/coll/reduction.h \
    src/coll/signature.c \
    src/coll/signature.h \
    src/coll/spread.c \
    src/coll/spread.h \
    src/coll/subgroups.c \
    src/coll/subgroups.h \
    src/coll/traits.c \
    src/coll/traits.h
