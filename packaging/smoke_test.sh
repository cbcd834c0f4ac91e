#!/bin/sh
# Tests the Tutti that a package has installed. Run it from the top of the source tree.
#
#   smoke_test.sh command            a checked allreduce, on one host and on two pretended ones
#   smoke_test.sh program            the README's C program and the smallest example, as jobs of 4 ranks
#   smoke_test.sh mpi MPICC MPIRUN   an MPI program under `tutti mpirun`
#   smoke_test.sh launcher MPIRUN    a job whose ranks find each other through an MPI's launcher
set -eux

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# Open MPI would refuse root and a single core, and look for ssh.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_plm_rsh_agent=false \
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

test_command() {
    tutti perf allreduce -n 2
    tutti perf allreduce -n 2 --hosts 2 -e 1M -f 8 -i 5
}

# run_program SOURCE
run_program() {
    # shellcheck disable=SC2046,SC2086 # lists of flags; conda's LDFLAGS name the folder of its libraries
    ${CC:-cc} "$1" -o "$folder/app" $(pkg-config --cflags --libs tutti) ${LDFLAGS:-}
    tutti run -n 4 "$folder/app"
}

test_program() {
    awk '/^```/ && inside { exit } inside; /^```c$/ { inside = 1 }' README.md >"$folder/app.c"
    run_program "$folder/app.c"
    run_program examples/allreduce.c >"$folder/sums"
    [ "$(grep -c 'the sum is 4$' "$folder/sums")" = 4 ]
}

test_mpi() {
    cat >"$folder/sum.c" <<'END'
#include <mpi.h>

int main(void)
{
    int sum = 1;
    MPI_Init(0, 0);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return sum != 2;
}
END
    "$1" "$folder/sum.c" -o "$folder/sum"
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$(command -v "$2")" >"$folder/mpirun"
    chmod +x "$folder/mpirun"
    PATH=$folder:$PATH
    status=0
    tutti mpirun -n 2 "$folder/sum" 2>"$folder/report" || status=$?
    cat "$folder/report"
    [ $status = 0 ]
    grep -q 'served 1 collective' "$folder/report"
}

test_launcher() {
    "$1" -n 2 tutti perf barrier -i 5 >"$folder/times"
    grep 'on 2 ranks' "$folder/times"
}

part=${1:?give command, program, mpi or launcher}
shift
"test_$part" "$@"
