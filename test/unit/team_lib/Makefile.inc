if WITH_HIER
test_run_core_SOURCES += \
    test/unit/team_lib/hier_pool.c
endif
