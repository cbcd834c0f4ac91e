# The preload, and beside it a layer for each ABI. No layer is linked to an MPI: it uses the one that
# the program has loaded, and looks up by name whatever is newer than MPI 3.
mpidir = $(libdir)/tutti/mpi
mpi_LTLIBRARIES =

if WITH_MPI
mpi_LTLIBRARIES += mpi/libtutti-mpi.la
mpi_libtutti_mpi_la_SOURCES = \
    contrib/marker.h contrib/mpi/functions.def contrib/mpi/preload.c contrib/mpi/variables.h
mpi_libtutti_mpi_la_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/contrib
mpi_libtutti_mpi_la_LDFLAGS = $(PLUGIN_FLAGS)
endif

MPI_LAYER = \
    contrib/mpi/arguments.c \
    contrib/mpi/call.h \
    contrib/mpi/channel.c \
    contrib/mpi/channel.h \
    contrib/mpi/collectives.c \
    contrib/mpi/communicator.c \
    contrib/mpi/communicator.h \
    contrib/mpi/completion.c \
    contrib/mpi/datatype.c \
    contrib/mpi/datatype.h \
    contrib/mpi/device.c \
    contrib/mpi/device.h \
    contrib/mpi/errors.c \
    contrib/mpi/errors.h \
    contrib/mpi/holds.c \
    contrib/mpi/holds.h \
    contrib/mpi/job.c \
    contrib/mpi/job.h \
    contrib/mpi/layer.h \
    contrib/mpi/messages.c \
    contrib/mpi/older_mpi.c \
    contrib/mpi/older_mpi.h \
    contrib/mpi/operand.c \
    contrib/mpi/operand.h \
    contrib/mpi/operation.c \
    contrib/mpi/operation.h \
    contrib/mpi/polling.c \
    contrib/mpi/real.c \
    contrib/mpi/reduction.c \
    contrib/mpi/reduction.h \
    contrib/mpi/report.c \
    contrib/mpi/report.h \
    contrib/mpi/requests.c \
    contrib/mpi/requests.h \
    contrib/mpi/variables.h \
    contrib/mpi/wording.c \
    contrib/mpi/wording.h
MPI_LAYER_CPP = -D_GNU_SOURCE -I$(srcdir)/src/api
MPI_LAYER_C = $(AM_CFLAGS) -fvisibility=hidden
MPI_LAYER_LD = $(PLUGIN_FLAGS) -Wl,-rpath,'$$ORIGIN/../..'

if WITH_MPI_OPENMPI
mpi_LTLIBRARIES += mpi/openmpi.la
mpi_openmpi_la_SOURCES = $(MPI_LAYER)
mpi_openmpi_la_CPPFLAGS = $(MPI_LAYER_CPP) $(MPI_OPENMPI_CPPFLAGS)
mpi_openmpi_la_CFLAGS = $(MPI_LAYER_C)
mpi_openmpi_la_LDFLAGS = $(MPI_LAYER_LD)
mpi_openmpi_la_LIBADD = lib/libtutti.la
endif

if WITH_MPI_MPICH
mpi_LTLIBRARIES += mpi/mpich.la
mpi_mpich_la_SOURCES = $(MPI_LAYER)
mpi_mpich_la_CPPFLAGS = $(MPI_LAYER_CPP) $(MPI_MPICH_CPPFLAGS)
mpi_mpich_la_CFLAGS = $(MPI_LAYER_C)
mpi_mpich_la_LDFLAGS = $(MPI_LAYER_LD)
mpi_mpich_la_LIBADD = lib/libtutti.la
endif

if WITH_MPI_STANDARD
mpi_LTLIBRARIES += mpi/standard.la
mpi_standard_la_SOURCES = $(MPI_LAYER)
mpi_standard_la_CPPFLAGS = $(MPI_LAYER_CPP) $(MPI_STANDARD_CPPFLAGS)
mpi_standard_la_CFLAGS = $(MPI_LAYER_C)
mpi_standard_la_LDFLAGS = $(MPI_LAYER_LD)
mpi_standard_la_LIBADD = lib/libtutti.la
endif

# Installing a layer links it again, against the installed libtutti.
install_mpi = install-mpiLTLIBRARIES
$(install_mpi): install-libLTLIBRARIES
