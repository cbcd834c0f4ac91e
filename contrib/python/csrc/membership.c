/* The methods that make a team, and agree.
 *
 * An abort does not end a shrink or an agreement, so each of these calls has a request even if it
 * blocks. After Ctrl-C that request goes on, and a team that it makes is destroyed. */
#include "errors.h"
#include "request.h"

typedef struct {
    int *ranks;
    int count;
    int color, key;
    int least, most;
} members_t;

typedef struct {
    signature_t signature;
    bool (*read)(members_t *members, call_t *call, const arguments_t *arguments);
    post_t *post;
    bool is_collective; /* so giving it up aborts the team */
} membership_form_t;

static PyObject *block(request_t *request, const membership_form_t *form)
{
    PyObject *result = request_wait(request);
    if (!result && form->is_collective && request->ended_parts == 0) {
        PyObject *exception = errors_take();
        team_abort_for(request->call.team, exception, request->call.function);
        errors_restore(exception);
    }
    return result;
}

static PyObject *run(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names,
                     const membership_form_t *form)
{
    arguments_t arguments;
    bool returns_request = false;
    if (!arguments_sort(&arguments, &form->signature, values, count, names) ||
        !request_is_wanted(&arguments, &returns_request))
        return NULL;
    request_t *request = request_new((team_t *)self, &arguments);
    if (!request)
        return NULL;
    request->call.yields = YIELDS_TEAM;
    members_t members = {0};
    PyObject *result = NULL;
    if (form->read(&members, &request->call, &arguments) &&
        request_post(request, form->post, &members))
        result = returns_request ? Py_NewRef(&request->base) : block(request, form);
    PyMem_Free(members.ranks);
    Py_DECREF(&request->base);
    return result;
}

/* ---- split ---- */

static bool read_split(members_t *members, call_t *call, const arguments_t *arguments)
{
    (void)call;
    members->color = -1;
    return arguments_read_int(arguments, KEY_COLOR, &members->color) &&
           arguments_read_int(arguments, KEY_KEY, &members->key);
}

static tutti_status_t post_split(tutti_team_t *team, call_t *call, const void *operands)
{
    const members_t *members = operands;
    return tutti_team_split(team, members->color, members->key, &call->made, &call->how);
}

static PyObject *split(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const membership_form_t form = {
        {"split", {KEY_COLOR, KEY_KEY}, KEY(COLOR), MEMBERSHIP_OPTIONS},
        read_split,
        post_split,
        .is_collective = true};
    return run(self, values, count, names, &form);
}

/* ---- create ---- */

static bool read_create(members_t *members, call_t *call, const arguments_t *arguments)
{
    (void)call;
    members->ranks = arguments_read_ranks(arguments, KEY_RANKS, &members->count);
    return members->ranks != NULL;
}

static tutti_status_t post_create(tutti_team_t *team, call_t *call, const void *operands)
{
    const members_t *members = operands;
    return tutti_team_create(team, members->ranks, members->count, &call->made, &call->how);
}

static PyObject *create(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const membership_form_t form = {
        {"create", {KEY_RANKS}, KEY(RANKS), MEMBERSHIP_OPTIONS}, read_create, .post = post_create};
    return run(self, values, count, names, &form);
}

/* ---- shrink ---- */

static bool read_shrink(members_t *members, call_t *call, const arguments_t *arguments)
{
    (void)call;
    if (!arguments_have(arguments, KEY_EXCLUDE))
        return true;
    members->ranks = arguments_read_ranks(arguments, KEY_EXCLUDE, &members->count);
    return members->ranks != NULL;
}

static tutti_status_t post_shrink(tutti_team_t *team, call_t *call, const void *operands)
{
    const members_t *members = operands;
    return tutti_team_shrink(team, members->ranks, members->count, &call->made, &call->how);
}

static PyObject *shrink(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const membership_form_t form = {
        {"shrink", {KEY_EXCLUDE}, 0, MEMBERSHIP_OPTIONS}, read_shrink, .post = post_shrink};
    return run(self, values, count, names, &form);
}

/* ---- grow ---- */

static bool read_grow(members_t *members, call_t *call, const arguments_t *arguments)
{
    (void)call;
    members->least = 1;
    if (!arguments_read_int(arguments, KEY_LEAST, &members->least))
        return false;
    members->most = members->least > 0 ? members->least : 1;
    return arguments_read_int(arguments, KEY_MOST, &members->most);
}

static tutti_status_t post_grow(tutti_team_t *team, call_t *call, const void *operands)
{
    const members_t *members = operands;
    return tutti_team_grow(team, members->least, members->most, &call->made, &call->how);
}

static PyObject *grow(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const membership_form_t form = {{"grow", {KEY_LEAST, KEY_MOST}, 0, MEMBERSHIP_OPTIONS},
                                           read_grow,
                                           post_grow,
                                           .is_collective = true};
    return run(self, values, count, names, &form);
}

/* ---- agree ---- */

static bool read_agree(members_t *members, call_t *call, const arguments_t *arguments)
{
    (void)members;
    call->yields = YIELDS_FLAG;
    call->number = PyObject_IsTrue(arguments_get(arguments, KEY_FLAG));
    return call->number >= 0;
}

static tutti_status_t post_agree(tutti_team_t *team, call_t *call, const void *operands)
{
    (void)operands;
    return tutti_team_agree(team, &call->number, &call->how);
}

static PyObject *agree(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *names)
{
    static const membership_form_t form = {
        {"agree", {KEY_FLAG}, KEY(FLAG), MEMBERSHIP_OPTIONS}, read_agree, .post = post_agree};
    return run(self, values, count, names, &form);
}

PyMethodDef membership_methods[] = {
    FAST_METHOD("split", split,
                "split($self, /, color, key=0, **how)\n--\n\n"
                "A collective. Ranks of one color form a team, ordered by key and then by rank. A\n"
                "color that is None or negative gets None. The label becomes the team's name."),
    FAST_METHOD("create", create,
                "create($self, /, ranks, **how)\n--\n\n"
                "Makes the team whose rank i is ranks[i] of this one. Only its members call."),
    FAST_METHOD("shrink", shrink,
                "shrink($self, /, exclude=(), **how)\n--\n\n"
                "Makes a team of the survivors, without those excluded. It works on a failed\n"
                "team. A rank that is left out gets AbortedError."),
    FAST_METHOD(
        "grow", grow,
        "grow($self, /, least=1, most=None, **how)\n--\n\n"
        "A collective. Waits for `least` newcomers and admits up to `most`, which defaults\n"
        "to max(least, 1). Returns the grown team, or None if too few came in time."),
    FAST_METHOD("agree", agree,
                "agree($self, /, flag, **how)\n--\n\n"
                "Returns the same on all ranks: whether every member called in time with a true\n"
                "flag. It works on a failed team."),
    {0},
};
