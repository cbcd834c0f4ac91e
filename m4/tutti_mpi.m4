# Finds an mpi.h for each of the three ABIs that contrib/mpi has a layer for. No MPI library is linked.
AC_DEFUN([TUTTI_CHECK_MPI], [
AC_ARG_WITH([mpi], [AS_HELP_STRING([--with-mpi@<:@=DIR,...@:>@],
    [serve programs of the MPIs in these prefixes, one for each ABI (default: the MPI on the PATH, if any)])])

# tutti_mpi_classify FLAGS FOLDER: sets mpi_abi, mpi_name and mpi_flags for FOLDER/mpi.h, or else mpi_problem.
tutti_mpi_classify() {
    mpi_flags=$[]1
    test "$[]2" = /usr/include || mpi_flags="-isystem $[]2${mpi_flags:+ $mpi_flags}"
    cat >conftest.c <<'SOURCE'
#include <mpi.h>
#if MPI_VERSION < 3
#elif defined OPEN_MPI && OMPI_MAJOR_VERSION >= 4
tutti_mpi openmpi Open_MPI_ OMPI_MAJOR_VERSION . OMPI_MINOR_VERSION . OMPI_RELEASE_VERSION
#elif defined MPICH_NAME && defined I_MPI_VERSION
tutti_mpi mpich Intel_MPI_ I_MPI_VERSION
#elif defined MPICH_NAME
tutti_mpi mpich MPICH_ MPICH_VERSION
#elif MPI_ABI_VERSION == 1
tutti_mpi standard ABI_ MPI_ABI_VERSION . MPI_ABI_SUBVERSION
#endif
SOURCE
    mpi_abi= mpi_name=
    if ! $CC $mpi_flags $CPPFLAGS -E conftest.c >conftest.i 2>&AS_MESSAGE_LOG_FD; then
        mpi_problem="$[]2/mpi.h does not compile; config.log says why"
    elif ! grep -F "\"$[]2/mpi.h\"" conftest.i >/dev/null; then
        mpi_problem="another mpi.h hides the one in $[]2; look for it in CC, CPPFLAGS and CPATH"
    else
        mpi_problem="$[]2/mpi.h is not that of Open MPI 4 or later, of MPICH 3 or later or an MPI derived from it, or of the standard ABI"
        mpi_line=$($CC $mpi_flags $CPPFLAGS -E -P conftest.c 2>/dev/null | sed -n 's/^tutti_mpi //p')
        mpi_abi=${mpi_line%% *}
        mpi_name=$(echo "${mpi_line#* }" | tr -d '" ' | tr _ ' ')
    fi
    rm -f conftest.c conftest.i
    test -n "$mpi_abi"
}

# tutti_mpi_find PREFIX: sets mpi_folder too. Distributions keep mpi.h where only mpicc knows. Only
# its flags are read, since the compiler that it names may be absent.
tutti_mpi_find() {
    mpi_problem="there is no $[]1/include/mpi.h, and no $[]1/bin/mpicc that names another"
    for mpi_folder in "$[]1/include" $("$[]1/bin/mpicc" -show 2>/dev/null | tr -d '"' | tr ' ' '\n' | sed -n 's/^-I//p'); do
        test -f "$mpi_folder/mpi.h" || continue
        mpi_folder=$(realpath "$mpi_folder")
        tutti_mpi_classify "" "$mpi_folder"
        return
    done
    return 1
}

# Takes the header just classified, unless its ABI has one.
tutti_mpi_take() {
    AS_VAR_SET_IF([mpi_${mpi_abi}_flags], [], [
        AS_VAR_SET([mpi_${mpi_abi}_flags], ["$mpi_flags"])
        AS_VAR_SET([mpi_${mpi_abi}_source], ["$mpi_name in $mpi_folder"])
        mpi_folders="$mpi_folders $mpi_folder"])
}

AC_MSG_CHECKING([for MPI])
mpi_folders=
AS_CASE([$with_mpi],
    [no], [],
    [''|yes], [
        mpi_problem="there is no mpicc, mpirun or mpiexec on the PATH"
        # When cross-compiling, the PATH has the MPI of the wrong machine.
        AS_IF([test "$with_mpi" = yes || test "$cross_compiling" != yes], [
            mpi_command=$(command -v mpicc || command -v mpirun || command -v mpiexec)
            test -n "$mpi_command" && tutti_mpi_find "$(dirname "$(dirname "$mpi_command")")" && tutti_mpi_take])
        mpi_path_problem=$mpi_problem
        test "$with_ucc_abi" != no && tutti_mpi_find "$with_ucc_abi" && tutti_mpi_take
        AS_IF([test "$with_mpi" = yes && test -z "$mpi_folders"], [AC_MSG_RESULT([no])
            AC_MSG_ERROR([--with-mpi: $mpi_path_problem. Install libopenmpi-dev or libmpich-dev (Debian, Ubuntu), or give the prefix of an MPI with --with-mpi=DIR.])])],
    [for mpi_prefix in $(echo "$with_mpi" | tr , ' '); do
        AS_IF([tutti_mpi_find "$mpi_prefix"], [], [AC_MSG_RESULT([no])
            AC_MSG_ERROR([--with-mpi: $mpi_prefix has no usable MPI: $mpi_problem.])])
        AS_VAR_SET_IF([mpi_${mpi_abi}_flags], [AC_MSG_RESULT([no])
            AS_VAR_COPY([mpi_first], [mpi_${mpi_abi}_source])
            AC_MSG_ERROR([--with-mpi: $mpi_first and $mpi_name in $mpi_folder have the same ABI. Name only one of them; its layer serves both.])])
        tutti_mpi_take
    done])
# With this macro, the mpi.h of MPICH 5 and of Intel MPI gives the standard ABI instead of their own.
for mpi_folder in $mpi_folders; do
    tutti_mpi_classify -DMPI_ABI "$mpi_folder" && tutti_mpi_take
done

mpi_abis= mpi_summary=
for mpi_abi in openmpi mpich standard; do
    AS_VAR_SET_IF([mpi_${mpi_abi}_flags], [
        AS_VAR_COPY([mpi_source], [mpi_${mpi_abi}_source])
        mpi_abis="${mpi_abis:+$mpi_abis }$mpi_abi"
        mpi_summary="${mpi_summary:+$mpi_summary, }$mpi_abi ($mpi_source)"])
done
: "${mpi_summary:=no}"
AC_MSG_RESULT([${mpi_abis:-no}])

AC_SUBST([MPI_OPENMPI_CPPFLAGS], [$mpi_openmpi_flags])
AC_SUBST([MPI_MPICH_CPPFLAGS], [$mpi_mpich_flags])
AC_SUBST([MPI_STANDARD_CPPFLAGS], [$mpi_standard_flags])
AM_CONDITIONAL([WITH_MPI], [test -n "$mpi_abis"])
AM_CONDITIONAL([WITH_MPI_OPENMPI], [test -n "$mpi_openmpi_source"])
AM_CONDITIONAL([WITH_MPI_MPICH], [test -n "$mpi_mpich_source"])
AM_CONDITIONAL([WITH_MPI_STANDARD], [test -n "$mpi_standard_source"])
])
