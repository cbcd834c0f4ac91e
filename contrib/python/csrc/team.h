/* The class Team. Its methods are in collectives.c, membership.c, observers.c and team.c. */
#ifndef PYTHON_TEAM_H
#define PYTHON_TEAM_H

#include "common.h"

#pragma GCC visibility push(hidden)

/* What a job's teams share. */
typedef struct {
    /* The list of functions that Tutti may call. Each team holds it until it has been destroyed,
     * and hides it from the garbage collector. */
    PyObject *observers;
    bool records_stacks;
} job_t;

typedef struct team {
    PyObject base;
    tutti_team_t *handle; /* NULL once it has been destroyed */
    int rank, size;
    job_t job;
    PyObject *weak_references;
    Py_ssize_t runs;                 /* of its requests, until they are collected */
    struct team *next, **link_to_it; /* among the teams that have a handle */
} team_t;

extern PyMethodDef collectives_methods[], membership_methods[], observers_methods[];
/* Functions of the module, on all teams of the process. */
extern PyMethodDef team_functions[];

bool team_open(PyObject *module);

/* Takes over the handle, also if it fails. */
PyObject *team_new(tutti_team_t *handle, const job_t *job);
/* Destroys a handle that has no Python object. */
void team_dispose(tutti_team_t *handle, const job_t *job);

void team_refuse_destroyed(const char *function);

/* Another thread may destroy the team, so no Python code may run between this and the call. */
static inline tutti_team_t *team_handle(const team_t *team, const char *function)
{
    if (UNLIKELY(!team->handle))
        team_refuse_destroyed(function);
    return team->handle;
}

/* A ticket for the team, or with NULL for a new meeting point. */
PyObject *team_create_ticket(tutti_team_t *handle);

/* Does nothing to a team that has been destroyed. */
void team_abort_for(const team_t *team, PyObject *exception, const char *function);

#pragma GCC visibility pop
#endif
