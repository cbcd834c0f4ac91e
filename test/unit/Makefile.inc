if HAVE_CMOCKA
check_PROGRAMS += test/run_unit
endif
test_run_unit_SOURCES = \
    test/support/reference.c \
    test/support/reference.h \
    test/unit/coll/placement.c \
    test/unit/main.c \
    test/unit/plan/plans.c \
    test/unit/unit.h \
    test/unit/utils/reduce.c \
    test/unit/utils/text.c
test_run_unit_CPPFLAGS = $(TEST_CPPFLAGS) -I$(srcdir)/test/unit $(CMOCKA_CFLAGS)
test_run_unit_LDADD = $(PARTS) $(CMOCKA_LIBS) -lm
