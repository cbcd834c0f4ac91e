# Finds the CUDA Toolkit and NCCL, and decides whether to build the cuda and nccl team libraries.

# TUTTI_CUDA_FIND: sets NVCC, cuda_include and cuda_libdir, or else cuda_problem.
AC_DEFUN([TUTTI_CUDA_FIND], [
    AS_CASE([$with_cuda],
        [''|yes], [cuda_path=$PATH${CUDA_HOME:+:$CUDA_HOME/bin}:/usr/local/cuda/bin],
        [cuda_path=$with_cuda/bin])
    AS_IF([test -z "$NVCC"], [AC_PATH_PROG([NVCC], [nvcc], [], [$cuda_path])])
    cuda_version=$(${NVCC:-false} --version 2>/dev/null | sed -n 's/.*release \([[0-9.]]*\).*/\1/p')
    # nvcc knows where its toolkit is, however that is laid out.
    cuda_paths=$(${NVCC:-false} $NVCCFLAGS --dryrun -x cu -c /dev/null 2>&1 |
        sed -n 's/^#\$ \(INCLUDES\|LIBRARIES\|TOP\)=//p' | tr -d '"' | sed 's/-[[IL]]\//\//g')
    AS_CASE([$with_cuda], [''|yes], [], [cuda_paths="$with_cuda $cuda_paths"])
    cuda_include= cuda_libdir=
    for base in $cuda_paths /usr "/usr/lib/$($CC -print-multiarch)"; do
        for dir in "$base" "$base/include" "$base/lib64" "$base/lib"; do
            AS_IF([test -z "$cuda_include" && test -f "$dir/cuda_runtime_api.h"], [cuda_include=$(cd "$dir" && pwd)])
            AS_IF([test -z "$cuda_libdir" && test -f "$dir/libcudart_static.a"], [cuda_libdir=$(cd "$dir" && pwd)])
        done
    done
    AS_IF([test -z "$cuda_version"], [cuda_problem="no working nvcc was found${NVCC:+ at $NVCC}"],
        [test "$(echo "$cuda_version" | awk -F. '{ print $[]1 * 100 + $[]2 }')" -lt 1107],
            [cuda_problem="CUDA $cuda_version is older than 11.7"],
        [test -z "$cuda_include" || test -z "$cuda_libdir"],
            [cuda_problem="the toolkit of $NVCC lacks cuda_runtime_api.h or libcudart_static.a"],
        [! $CC -isystem "$cuda_include" $CPPFLAGS -include nvtx3/nvToolsExt.h -E -x c /dev/null >/dev/null 2>&AS_MESSAGE_LOG_FD],
            [cuda_problem="the toolkit of $NVCC lacks nvtx3/nvToolsExt.h (cuda-nvtx from NVIDIA, cuda-nvtx-dev from conda-forge)"])
])

# TUTTI_CUDA_ARCHITECTURES: sets NVCC_ARCH_FLAGS and cuda_archs. The last one is also kept as PTX,
# which the driver compiles for GPUs that are newer still.
AC_DEFUN([TUTTI_CUDA_ARCHITECTURES], [
    cuda_known=$(echo $($NVCC --list-gpu-code | sed -n 's/^sm_\([[0-9]]*\)$/\1/p' | sort -n))
    AS_CASE([$with_cuda_arch],
        [''|yes|all], [cuda_archs=$cuda_known],
        [cuda_archs=$(echo $(echo "$with_cuda_arch" | tr ',; ' '\n\n\n' | sed 's/^sm_//; s/^compute_//; s/\.//' | sort -n))])
    NVCC_ARCH_FLAGS=
    for arch in $cuda_archs; do
        AS_CASE([" $cuda_known "], [*" ${arch%[[af]]} "*], [],
            [AC_MSG_ERROR([--with-cuda-arch: CUDA $cuda_version cannot build for sm_$arch; it supports $cuda_known])])
        NVCC_ARCH_FLAGS="$NVCC_ARCH_FLAGS -gencode=arch=compute_$arch,code=sm_$arch"
        cuda_newest=${arch%[[af]]}
    done
    NVCC_ARCH_FLAGS="$NVCC_ARCH_FLAGS -gencode=arch=compute_$cuda_newest,code=compute_$cuda_newest"
])

AC_DEFUN([TUTTI_CHECK_CUDA], [
    AC_ARG_WITH([cuda], [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
        [build the cuda team library, with the toolkit in DIR (default: if nvcc is found)])])
    AC_ARG_WITH([cuda-arch], [AS_HELP_STRING([--with-cuda-arch=LIST],
        [GPUs to build for, such as 80,90 (default: all that nvcc supports); PTX is added])])
    AC_ARG_VAR([NVCC], [the CUDA compiler])
    AC_ARG_VAR([NVCCFLAGS], [more flags for the CUDA compiler])
    AS_IF([test "$with_cuda" = no && test "$want_cuda" = yes],
        [AC_MSG_ERROR([--with-team-libs asks for cuda, which --without-cuda rules out])])
    AS_IF([test "$want_cuda" = no && test "${with_cuda:-no}" != no],
        [AC_MSG_ERROR([--with-cuda asks for cuda, which --with-team-libs leaves out])])
    AS_IF([test "$with_cuda" = no], [want_cuda=no],
        [test "$want_cuda" = maybe && test -n "$with_cuda$with_cuda_arch$NVCC"], [want_cuda=yes])

    cuda_summary=no cuda_problem=
    AS_IF([test "$want_cuda" != no], [TUTTI_CUDA_FIND])
    AS_IF([test "$want_cuda" != no && test -z "$cuda_problem"], [
        TUTTI_CUDA_ARCHITECTURES
        AC_MSG_CHECKING([whether $NVCC compiles a kernel])
        echo '__global__ void kernel(int *x) { *x = 1; }' >conftest.cu
        AS_IF([$NVCC $NVCCFLAGS -arch=sm_$cuda_newest -c conftest.cu -o conftest.o >conftest.err 2>&1],
            [AC_MSG_RESULT([yes])],
            [AC_MSG_RESULT([no])
             cat conftest.err >&AS_MESSAGE_LOG_FD
             cuda_problem="$NVCC $NVCCFLAGS cannot compile a kernel: $(head -n 1 conftest.err | tr -d '\\"'). If the host compiler is too new for it, try NVCCFLAGS='-ccbin g++-12'"])
        rm -f conftest.cu conftest.o conftest.err])
    AS_IF([test "$want_cuda" = no], [],
        [test -z "$cuda_problem"], [
            want_cuda=yes
            cuda_summary="$cuda_version, for sm $cuda_archs and PTX"
            AS_IF([test "$cuda_include" != /usr/include], [CUDA_CPPFLAGS="-isystem $cuda_include"])
            CUDA_LIBS="-L$cuda_libdir -lcudart_static -lrt -lstdc++"],
        [test "$want_cuda" = yes], [AC_MSG_ERROR(
            [$cuda_problem. Install the CUDA Toolkit (nvidia-cuda-toolkit on Debian and Ubuntu, or cuda-toolkit from NVIDIA or conda-forge), give its prefix with --with-cuda=DIR, or build --without-cuda.])],
        [want_cuda=no cuda_summary="no: $cuda_problem"])
    AC_SUBST([NVCC_ARCH_FLAGS])
    AC_SUBST([CUDA_CPPFLAGS])
    AC_SUBST([CUDA_LIBS])
])

# Nothing is linked to NCCL: the ranks that have a GPU open it. The drop-in takes its names from it.
AC_DEFUN([TUTTI_CHECK_NCCL], [
AC_ARG_WITH([nccl], [AS_HELP_STRING([--with-nccl@<:@=DIR@:>@],
    [build the nccl team library and the drop-in libnccl.so.2, for NCCL 2.14 or later (default: if it is found)])])
AS_CASE([$with_nccl], [no], [want_nccl=no], [''], [], [want_nccl=yes])
AS_CASE([$with_nccl], [''|yes], [nccl_folders="$cuda_include /usr/include /usr/local/include"],
    [nccl_folders=$with_nccl/include])
nccl_summary=no NCCL_LIBRARY=
for folder in $nccl_folders; do
    nccl_code=$(sed -n 's/^.define NCCL_VERSION_CODE \([[0-9]]*\).*/\1/p' "$folder/nccl.h" 2>/dev/null)
    AS_IF([test "$want_nccl" != no && test "$want_cuda" = yes && test "${nccl_code:-0}" -ge 21400], [
        nccl_summary="$((nccl_code / 10000)).$((nccl_code / 100 % 100)) in $folder"
        AS_IF([test "$folder" != /usr/include], [NCCL_CPPFLAGS="-isystem $folder"])
        AC_DEFINE_UNQUOTED([NCCL_FOLDER], ["$folder/../lib"], [Where to look for libnccl last.])
        for file in "$folder/../lib" "$folder/../lib64" "$folder/../lib/$($CC -print-multiarch)"; do
            AS_IF([test -z "$NCCL_LIBRARY" && test -f "$file/libnccl.so.2"], [NCCL_LIBRARY=$file/libnccl.so.2])
        done
        AS_IF([test -z "$NCCL_LIBRARY"],
            [nccl_summary="$nccl_summary; no drop-in, since there is no libnccl.so.2 beside that folder"])
        break])
done
AS_IF([test "$nccl_summary" != no], [want_nccl=yes],
    [test "$want_nccl" = yes], [AC_MSG_ERROR(
[The nccl team library needs cuda, and NCCL 2.14 or later. Install libnccl-dev (NVIDIA) or nccl
(conda-forge), give its prefix with --with-nccl=DIR, or build --without-nccl.])],
    [want_nccl=no])
AC_SUBST([NCCL_CPPFLAGS])
AC_SUBST([NCCL_LIBRARY])
AM_CONDITIONAL([WITH_NCCL_DROP_IN], [test -n "$NCCL_LIBRARY"])
AM_CONDITIONAL([NCCL_HAS_ALL_TESTED], [test "${nccl_code:-0}" -ge 22809])
])
