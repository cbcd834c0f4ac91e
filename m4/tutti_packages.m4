# Finds hwloc, UCX, PMIx and the headers of UCC.

# TUTTI_FIND_PACKAGE(NAME, PREFIX, pkg-config name, libs, header, test expression, function, version macros)
#
# Looks under $with_NAME if that is a folder, else asks pkg-config, else tries the default paths.
# Sets PREFIX_CPPFLAGS, PREFIX_LIBS, NAME_found (yes or no), NAME_version, NAME_libdir, NAME_summary
# for the end of configure, and NAME_place for its error messages.
AC_DEFUN([TUTTI_FIND_PACKAGE], [
    AS_CASE([$with_$1],
        [''|yes], [
            $2_CPPFLAGS=$($PKG_CONFIG --cflags $3 2>/dev/null)
            $1_libdir=$($PKG_CONFIG --libs-only-L $3 2>/dev/null | sed 's/^-L//; s/ .*//')],
        [
            $2_CPPFLAGS="-isystem $with_$1/include"
            $1_libdir=$with_$1/lib
            AS_IF([ls "$with_$1"/lib64/lib$1* "$with_$1"/lib64/libucp* 2>/dev/null | grep -q .], [$1_libdir=$with_$1/lib64])
            AS_IF([test "$with_$1" = /usr], [$2_CPPFLAGS= $1_libdir=])])
    $2_LIBS="${$1_libdir:+-L$$1_libdir -Wl,-rpath,$$1_libdir }$4"
    saved_CPPFLAGS=$CPPFLAGS saved_LIBS=$LIBS
    CPPFLAGS="$$2_CPPFLAGS $CPPFLAGS" LIBS="$$2_LIBS $LIBS"
    AC_MSG_CHECKING([for $1])
    AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <$5>
#if !($6)
#error too old
#endif]], [[void *volatile used = (void *)$7; return !used;]])], [$1_found=yes], [$1_found=no])
    # A folder that lacks it must not be rescued by the system's copy.
    AS_CASE([$with_$1], [''|yes], [], [AS_IF([test ! -f "$with_$1/include/$5"], [$1_found=no])])
    AC_MSG_RESULT([$$1_found])
    $1_version=$(printf '#include <%s>\nversion $8\n' $5 | $CC $CPPFLAGS -E -P - 2>/dev/null | sed -n 's/^version //p' | tr -d '" ')
    $1_summary="$$1_version${$1_libdir:+ in $$1_libdir}"
    AS_CASE([$with_$1], [''|yes], [$1_place=], [$1_place=" under $with_$1"])
    CPPFLAGS=$saved_CPPFLAGS LIBS=$saved_LIBS
    AC_SUBST([$2_CPPFLAGS])
    AC_SUBST([$2_LIBS])
])

AC_DEFUN([TUTTI_CHECK_HWLOC], [
    AC_ARG_WITH([hwloc], [AS_HELP_STRING([--with-hwloc=DIR], [where hwloc 2 is installed])])
    AS_IF([test "$with_hwloc" = no], [AC_MSG_ERROR([Tutti cannot be built without hwloc])])
    TUTTI_FIND_PACKAGE([hwloc], [HWLOC], [hwloc], [-lhwloc], [hwloc.h],
        [HWLOC_API_VERSION >= 0x20100], [hwloc_topology_load], [HWLOC_VERSION])
    AS_IF([test "$hwloc_found" = no], [AC_MSG_ERROR(
        [hwloc 2.1 or later was not found$hwloc_place. Install libhwloc-dev (Debian, Ubuntu), hwloc-devel (Fedora) or libhwloc (conda-forge), or give its prefix with --with-hwloc=DIR.])])
])

AC_DEFUN([TUTTI_CHECK_UCX], [
    AC_ARG_WITH([ucx], [AS_HELP_STRING([--with-ucx=DIR], [where UCX 1.13 or later is installed])])
    AS_IF([test "$with_ucx" = no && test "$with_team_libs" != yes && test "$want_ucx" = yes],
        [AC_MSG_ERROR([--with-team-libs asks for ucx, which --without-ucx rules out])])
    AS_IF([test "$with_ucx" = no], [want_ucx=no])
    ucx_summary=no
    AS_IF([test "$want_ucx" = yes], [
        TUTTI_FIND_PACKAGE([ucx], [UCX], [ucx], [-lucp -lucs], [ucp/api/ucp.h],
            [UCP_API_VERSION >= UCP_VERSION(1, 13)], [ucp_tag_send_nbx], [UCP_API_MAJOR . UCP_API_MINOR])
        AS_IF([test "$ucx_found" = no], [AC_MSG_ERROR(
            [UCX 1.13 or later was not found$ucx_place. Install libucx-dev (Debian, Ubuntu), ucx-devel (Fedora) or ucx (conda-forge), or give its prefix with --with-ucx=DIR. For one host only, --without-ucx will do.])])])
])

# Only its header is used here. The library is opened when a job runs under a PMIx launcher.
AC_DEFUN([TUTTI_CHECK_PMIX], [
AC_ARG_WITH([pmix], [AS_HELP_STRING([--with-pmix@<:@=DIR@:>@],
    [start under mpirun and srun through PMIx 3 or later (default: if it is found)])])
pmix_found=no
AS_IF([test "$with_pmix" != no], [
    TUTTI_FIND_PACKAGE([pmix], [PMIX], [pmix], [], [pmix.h],
        [PMIX_VERSION_MAJOR >= 3], [sizeof(&PMIx_Init)], [PMIX_VERSION_MAJOR . PMIX_VERSION_MINOR])])
AS_IF([test "$pmix_found" = yes], [
    pmix_summary=$(echo "$pmix_version" | tr -d L)${pmix_libdir:+ in $pmix_libdir}
    AC_DEFINE_UNQUOTED([PMIX_FOLDER], ["$pmix_libdir"], [Where libpmix was found, if it was.])],
    [test "${with_pmix:-no}" != no], [AC_MSG_ERROR(
[PMIx 3 or later was not found$pmix_place. Install libpmix-dev (Debian, Ubuntu), pmix-devel
(Fedora) or libpmix-devel (conda-forge), or give its prefix with --with-pmix=DIR.])],
    [pmix_summary=no PMIX_CPPFLAGS=])
])

# Only UCC's headers are used, to build a library with its interface.
AC_DEFUN([TUTTI_CHECK_UCC_ABI], [
    AC_ARG_WITH([ucc-abi], [AS_HELP_STRING([--with-ucc-abi=DIR],
        [build a libucc.so.1 for Open MPI, from the headers of the UCC that is installed in DIR])],
        [], [with_ucc_abi=no])
    AS_IF([test "$with_ucc_abi" = yes], [with_ucc_abi=/usr])
    ucc_summary=no
    AS_IF([test "$with_ucc_abi" != no], [
        AS_IF([test ! -f "$with_ucc_abi/include/ucc/api/ucc.h"], [AC_MSG_ERROR(
            [ucc/api/ucc.h was not found under $with_ucc_abi/include. Install ucc (conda-forge), and give its prefix with --with-ucc-abi=DIR.])])
        ucc_summary="from the headers in $with_ucc_abi"
        AC_SUBST([UCC_CPPFLAGS], ["-idirafter $with_ucc_abi/include"])])
    AM_CONDITIONAL([WITH_UCC_ABI], [test "$with_ucc_abi" != no])
])
