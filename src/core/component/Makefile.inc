lib_libtutti_la_SOURCES += \
    src/core/component/addresses.c \
    src/core/component/addresses.h \
    src/core/component/job_libs.c \
    src/core/component/job_libs.h \
    src/core/component/late_libs.c \
    src/core/component/late_libs.h \
    src/core/component/modules.c \
    src/core/component/modules.h \
    src/core/component/services.c \
    src/core/component/services.h
