# TUTTI_RELATIVE_PATH(NAME, FROM, TO): substitutes the way from one installation folder to another.
AC_DEFUN([TUTTI_RELATIVE_PATH], [
$1=$(test "$prefix" != NONE || prefix=$ac_default_prefix
     test "$exec_prefix" != NONE || exec_prefix=$prefix
     from=$$2 to=$$3
     for level in 1 2 3; do eval "from=\"$from\" to=\"$to\""; done
     realpath -ms --relative-to="$from" "$to")
AC_SUBST([$1])
])
