test_run_unit_SOURCES += \
    test/support/plugins/stand_in.c \
    test/unit/plan/fake_team.c \
    test/unit/plan/fake_team.h \
    test/unit/plan/plans.c \
    test/unit/plan/runner.c
