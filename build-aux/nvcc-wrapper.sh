#!/bin/sh
# Lets libtool drive nvcc. Libtool rewrites -Xcompiler and passes a bare -fPIC, so the command comes
# in NVCC_COMMAND, out of its sight, and the flag is translated here.
set -eu
for argument; do
    shift
    [ "$argument" != -fPIC ] || argument=--compiler-options=-fPIC
    set -- "$@" "$argument"
done
# shellcheck disable=SC2086 # it is a command with its flags
exec $NVCC_COMMAND "$@"
