# In a folder of its own, so that it never shadows a real UCC.
if WITH_UCC_ABI
uccdir = $(libdir)/tutti/ucc
ucc_LTLIBRARIES = ucc/libucc.la
ucc_libucc_la_SOURCES = \
    contrib/ucc/abi.h \
    contrib/ucc/arguments.c \
    contrib/ucc/arguments.h \
    contrib/ucc/call.c \
    contrib/ucc/call.h \
    contrib/ucc/collective.c \
    contrib/ucc/context.c \
    contrib/ucc/first_use.c \
    contrib/ucc/first_use.h \
    contrib/ucc/library.c \
    contrib/ucc/members.c \
    contrib/ucc/members.h \
    contrib/ucc/team.c \
    contrib/ucc/unsupported.c
ucc_libucc_la_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/src/api $(UCC_CPPFLAGS)
ucc_libucc_la_LIBADD = lib/libtutti.la
ucc_libucc_la_LDFLAGS = -version-info 1:0:0 -Wl,-rpath,'$$ORIGIN/../..'

# Installing it links it again, against the installed libtutti.
install_ucc = install-uccLTLIBRARIES
$(install_ucc): install-libLTLIBRARIES
endif
