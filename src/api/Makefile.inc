include_HEADERS = src/api/tutti.h src/api/tutti_team_lib.h
lib_libtutti_la_SOURCES += src/api/tutti_inspect.h
EXTRA_DIST += src/api/libtutti.map
