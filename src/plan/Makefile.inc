noinst_LTLIBRARIES += libplan.la
libplan_la_SOURCES = \
    src/plan/algorithms.c \
    src/plan/algorithms.def \
    src/plan/algorithms.h \
    src/plan/algorithms/bruck.c \
    src/plan/algorithms/chain.c \
    src/plan/algorithms/circulant.c \
    src/plan/algorithms/composed.c \
    src/plan/algorithms/direct.c \
    src/plan/algorithms/dissemination.c \
    src/plan/algorithms/double_tree.c \
    src/plan/algorithms/knomial.c \
    src/plan/algorithms/pairwise.c \
    src/plan/algorithms/recursive_doubling.c \
    src/plan/algorithms/ring.c \
    src/plan/brief.c \
    src/plan/brief.h \
    src/plan/cost.c \
    src/plan/cost.h \
    src/plan/hierarchy.c \
    src/plan/hierarchy.h \
    src/plan/layout.c \
    src/plan/layout.h \
    src/plan/link.c \
    src/plan/link.h \
    src/plan/messages.c \
    src/plan/messages.h \
    src/plan/plan.c \
    src/plan/plan.h \
    src/plan/runner.c \
    src/plan/runner.h \
    src/plan/task.c \
    src/plan/task.h \
    src/plan/verify.c \
    src/plan/verify.h \
    src/plan/workspace.c \
    src/plan/workspace.h
