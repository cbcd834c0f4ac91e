test_run_unit_SOURCES +=
