if HAVE_CMOCKA
check_PROGRAMS += test/run_unit test/run_core
endif

# The parts without state.
test_run_unit_SOURCES = \
    test/support/awkward_blocks.h \
    test/support/reference.c \
    test/support/reference.h \
    test/unit/main.c \
    test/unit/unit.h
test_run_unit_CPPFLAGS = $(TEST_CPPFLAGS) -I$(srcdir)/test/unit $(CMOCKA_CFLAGS)
test_run_unit_LDADD = $(PARTS) $(CMOCKA_LIBS) -lm

# The core, from the library's own objects.
test_run_core_SOURCES = test/unit/main.c
test_run_core_CPPFLAGS = $(test_run_unit_CPPFLAGS)
test_run_core_LDADD = $(lib_libtutti_la_OBJECTS) $(lib_libtutti_la_LIBADD) $(CMOCKA_LIBS)
test_run_core_DEPENDENCIES = $(lib_libtutti_la_OBJECTS) $(PARTS)

include test/unit/coll/Makefile.inc
include test/unit/core/Makefile.inc
include test/unit/core/control/Makefile.inc
include test/unit/memory/Makefile.inc
include test/unit/plan/Makefile.inc
include test/unit/team_lib/Makefile.inc
include test/unit/transport/Makefile.inc
include test/unit/utils/Makefile.inc
