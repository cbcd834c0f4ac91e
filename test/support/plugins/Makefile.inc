# Without -rpath, libtool makes no shared object of a library that is not installed.
check_LTLIBRARIES += test/support/plugins/tutti_stand_in.la
test_support_plugins_tutti_stand_in_la_SOURCES = test/support/plugins/stand_in.c
test_support_plugins_tutti_stand_in_la_LDFLAGS = $(MODULE_FLAGS) -rpath $(moduledir)
EXTRA_test_run_jobs_DEPENDENCIES += test/support/plugins/tutti_stand_in.la
