test_run_core_SOURCES +=
