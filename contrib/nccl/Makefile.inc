# In a folder of its own, so that it never shadows a real NCCL.
if WITH_NCCL_DROP_IN
nccldir = $(libdir)/tutti/nccl
nccl_LTLIBRARIES = nccl/libnccl.la
nccl_libnccl_la_SOURCES = \
    contrib/marker.h \
    contrib/nccl/call.c \
    contrib/nccl/call.h \
    contrib/nccl/collectives.c \
    contrib/nccl/communicator.c \
    contrib/nccl/communicator.h \
    contrib/nccl/creation.c \
    contrib/nccl/driver.c \
    contrib/nccl/driver.h \
    contrib/nccl/drop_in.h \
    contrib/nccl/elements.c \
    contrib/nccl/elements.h \
    contrib/nccl/ending.c \
    contrib/nccl/ending.h \
    contrib/nccl/errors.c \
    contrib/nccl/errors.h \
    contrib/nccl/failures.c \
    contrib/nccl/failures.h \
    contrib/nccl/group.c \
    contrib/nccl/group.h \
    contrib/nccl/jobs.c \
    contrib/nccl/jobs.h \
    contrib/nccl/launch.c \
    contrib/nccl/launch.h \
    contrib/nccl/library.c \
    contrib/nccl/memory.c \
    contrib/nccl/report.c \
    contrib/nccl/report.h \
    contrib/nccl/settings.c \
    contrib/nccl/settings.h \
    contrib/nccl/unsupported.c \
    contrib/nccl/unsupported.h \
    contrib/nccl/workers.c \
    contrib/nccl/workers.h
nccl_libnccl_la_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/src/api -I$(srcdir)/contrib \
    $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS)
nccl_libnccl_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
nccl_libnccl_la_LIBADD = lib/libtutti.la -lm
# It has threads and exit handlers, so it is never unloaded.
nccl_libnccl_la_LDFLAGS = -version-info 2:0:0 -Wl,-z,nodelete -Wl,-rpath,'$$ORIGIN/../..'

# Through a variable, since Automake drops its own rule for a target that is named here.
USES_NCCL_NAMES = contrib/nccl/nccl_libnccl_la-unsupported.lo
$(USES_NCCL_NAMES): nccl/names.def
nccl/names.def: $(NCCL_LIBRARY)
	$(AM_V_at)$(MKDIR_P) $(@D)
	$(AM_V_GEN)$(NM) -D --defined-only $(NCCL_LIBRARY) | \
	    $(SED) -n 's/.* [TW] \(p\{0,1\}nccl[A-Za-z0-9_]*\)$$/NAME(\1)/p' | grep . >$@.new && mv $@.new $@
CLEANFILES = nccl/names.def

# Installing it links it again, against the installed libtutti.
install_nccl = install-ncclLTLIBRARIES
$(install_nccl): install-libLTLIBRARIES
endif
