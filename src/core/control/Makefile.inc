# The state machine, which test/simulator compiles too.
CONTROL_PROTOCOL = \
    src/core/control/protocol/admission.c \
    src/core/control/protocol/agreement.c \
    src/core/control/protocol/agreement.h \
    src/core/control/protocol/allocation.c \
    src/core/control/protocol/allocation.h \
    src/core/control/protocol/cards.c \
    src/core/control/protocol/compare.c \
    src/core/control/protocol/control.c \
    src/core/control/protocol/control.h \
    src/core/control/protocol/detector.c \
    src/core/control/protocol/explanation.c \
    src/core/control/protocol/explanation.h \
    src/core/control/protocol/facts.c \
    src/core/control/protocol/facts.h \
    src/core/control/protocol/internal.h \
    src/core/control/protocol/leader.c \
    src/core/control/protocol/links.c \
    src/core/control/protocol/links.h \
    src/core/control/protocol/outcasts.c \
    src/core/control/protocol/rank_set.c \
    src/core/control/protocol/rank_set.h \
    src/core/control/protocol/resolution.c \
    src/core/control/protocol/resolution.h \
    src/core/control/protocol/ring.c \
    src/core/control/protocol/stacks.c \
    src/core/control/protocol/stall.c \
    src/core/control/protocol/survey.c \
    src/core/control/protocol/tally.c \
    src/core/control/protocol/tally.h \
    src/core/control/protocol/teams.c \
    src/core/control/protocol/votes.c \
    src/core/control/protocol/waves.c \
    src/core/control/protocol/waves.h

lib_libtutti_la_SOURCES += \
    $(CONTROL_PROTOCOL) \
    src/core/control/calls.c \
    src/core/control/dump_socket.c \
    src/core/control/failure.c \
    src/core/control/failure.h \
    src/core/control/handshake.c \
    src/core/control/handshake.h \
    src/core/control/interfaces.c \
    src/core/control/interfaces.h \
    src/core/control/internal.h \
    src/core/control/monitor.c \
    src/core/control/monitor.h \
    src/core/control/overlay.c \
    src/core/control/overlay.h \
    src/core/control/port.c \
    src/core/control/process_info.c \
    src/core/control/process_info.h \
    src/core/control/report.c \
    src/core/control/watchers.c
