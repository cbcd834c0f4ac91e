if WITH_NCCL
module_LTLIBRARIES += lib/tutti_nccl.la
lib_tutti_nccl_la_SOURCES = \
    src/team_lib/nccl/nccl.c
lib_tutti_nccl_la_CPPFLAGS = $(AM_CPPFLAGS) $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS)
lib_tutti_nccl_la_LIBADD = libcoll.la libutils.la $(CUDA_LIBS)
lib_tutti_nccl_la_LDFLAGS = $(MODULE_FLAGS)
endif
