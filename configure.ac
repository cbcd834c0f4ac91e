AC_PREREQ([2.69])
AC_INIT([Tutti], [0.2.0], [], [tutti])
AC_CONFIG_SRCDIR([src/api/tutti.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_REQUIRE_AUX_FILE([tap-driver.sh])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_LN_S
AM_PROG_AR
LT_INIT([dlopen disable-static])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([Tutti runs on Linux only])])
AM_CONDITIONAL([X86_64], [test "$host_cpu" = x86_64])
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([dlopen], [dl])
AC_CHECK_FUNC([gettid], [], [AC_SUBST([OLD_GLIBC_CPPFLAGS], ['-include $(srcdir)/build-aux/old_glibc.h'])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [make compiler warnings errors])])
AS_IF([test "$enable_werror" = yes], [WERROR=-Werror NVCC_WERROR=-Werror=all-warnings])
AC_SUBST([WERROR])
AC_SUBST([NVCC_WERROR])

AC_ARG_ENABLE([assertions],
    [AS_HELP_STRING([--enable-assertions], [check invariants and lock rules at run time, and abort if one fails])])
AS_IF([test "$enable_assertions" = yes], [AC_DEFINE([WITH_ASSERTIONS], [1], [For utils/assertion.h.])])

AC_ARG_WITH([team-libs],
    [AS_HELP_STRING([--with-team-libs=LIST],
        [build only these, out of shm,ucx,hier,cuda,nccl (default: all, but the last two only if found)])],
    [], [with_team_libs=yes])
AS_IF([test "$with_team_libs" = yes], [want_shm=yes want_ucx=yes want_hier=yes want_cuda=maybe want_nccl=maybe], [
    want_shm=no want_ucx=no want_hier=no want_cuda=no want_nccl=no
    for lib in $(echo "$with_team_libs" | tr , ' '); do
        AS_CASE([$lib], [shm|ucx|hier|cuda|nccl], [AS_VAR_SET([want_$lib], [yes])],
            [AC_MSG_ERROR([--with-team-libs: "$lib" is not one of shm, ucx, hier, cuda and nccl])])
    done])

TUTTI_CHECK_HWLOC
TUTTI_CHECK_UCX
TUTTI_CHECK_PMIX
TUTTI_CHECK_UCC_ABI
TUTTI_CHECK_MPI
TUTTI_CHECK_CUDA
TUTTI_CHECK_NCCL
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes],
    [have_cmocka="no: make check needs it (Debian: libcmocka-dev)"])

AS_IF([test "$want_shm$want_ucx" = nono],
    [AC_MSG_ERROR([Tutti needs at least one of the team libraries shm and ucx])])
team_libs=
for lib in shm ucx hier cuda nccl; do
    AS_VAR_IF([want_$lib], [yes], [team_libs="${team_libs:+$team_libs }$lib"])
done
AC_SUBST([TEAM_LIBS], [$team_libs])
AM_CONDITIONAL([WITH_SHM], [test "$want_shm" = yes])
AM_CONDITIONAL([WITH_UCX], [test "$want_ucx" = yes])
AM_CONDITIONAL([WITH_HIER], [test "$want_hier" = yes])
AM_CONDITIONAL([WITH_CUDA], [test "$want_cuda" = yes])
AM_CONDITIONAL([WITH_NCCL], [test "$want_nccl" = yes])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

TUTTI_RELATIVE_PATH([BIN_TO_LIB], [bindir], [libdir])
TUTTI_RELATIVE_PATH([LIB_TO_INCLUDE], [libdir], [includedir])
TUTTI_RELATIVE_PATH([PC_TO_LIB], [pkgconfigdir], [libdir])
TUTTI_RELATIVE_PATH([PC_TO_INCLUDE], [pkgconfigdir], [includedir])

AC_CONFIG_HEADERS([config.h])
AC_DEFINE_UNQUOTED([BUILD_TEAM_LIBS], ["$team_libs"], [For tutti info.])
AC_DEFINE_UNQUOTED([BUILD_UCX], ["$ucx_summary"], [For tutti info.])
AC_DEFINE_UNQUOTED([BUILD_HWLOC], ["$hwloc_summary"], [For tutti info.])
AC_DEFINE_UNQUOTED([BUILD_PMIX], ["$pmix_summary"], [For tutti info.])
AC_DEFINE_UNQUOTED([BUILD_MPI], ["${mpi_abis:-no}"], [For tutti info.])
AC_DEFINE_UNQUOTED([BUILD_CUDA], ["$cuda_summary"], [For tutti info.])
AC_CONFIG_FILES([Makefile tutti.pc:packaging/tutti.pc.in TuttiConfig.cmake:packaging/TuttiConfig.cmake.in
    TuttiConfigVersion.cmake:packaging/TuttiConfigVersion.cmake.in])
AC_OUTPUT

cat <<END

Tutti $PACKAGE_VERSION
  prefix           $prefix
  compiler         $CC $CFLAGS
  team libraries   $team_libs
  UCX              $ucx_summary
  hwloc            $hwloc_summary
  PMIx             $pmix_summary
  CUDA             $cuda_summary
  NCCL             $nccl_summary
  MPI layers       $mpi_summary
  libucc.so.1      $ucc_summary
  cmocka           $have_cmocka

END
