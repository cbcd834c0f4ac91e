/* What the programs that call UCC's interface share. A job of Tutti's is their out-of-band means.
 */
#ifndef UCC_CLIENT_H
#define UCC_CLIENT_H

#include <stdlib.h>
#include <tutti.h>
#include <ucc/api/ucc.h>

#define EXPECT(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static tutti_team_t *world;
static ucc_context_h context;

static inline ucc_status_t oob_begin(void *src, void *dst, size_t bytes, void *team, void **request)
{
    EXPECT(tutti_allgather(team, src, dst, bytes, TUTTI_UINT8,
                           TUTTI_CALL(.request = (tutti_request_t **)request)) == TUTTI_OK);
    return UCC_OK;
}

static inline ucc_status_t oob_test(void *request)
{
    tutti_status_t status = tutti_test(request);
    if (status == TUTTI_IN_PROGRESS)
        return UCC_INPROGRESS;
    return status == TUTTI_OK ? UCC_OK : UCC_ERR_NO_MESSAGE;
}

static inline ucc_status_t oob_free(void *request)
{
    EXPECT(tutti_request_free(request) == TUTTI_OK);
    return UCC_OK;
}

static inline ucc_oob_coll_t oob_over(tutti_team_t *team)
{
    return (ucc_oob_coll_t){oob_begin,
                            oob_test,
                            oob_free,
                            team,
                            (uint32_t)tutti_size(team),
                            (uint32_t)tutti_rank(team)};
}

static inline ucc_context_h make_context(tutti_team_t *team, ucc_thread_mode_t mode)
{
    ucc_lib_h lib;
    ucc_context_h made;
    ucc_lib_params_t asked = {UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucc_lib_attr_t given = {.mask = UCC_LIB_ATTR_FIELD_THREAD_MODE};
    ucc_context_params_t with = {UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob_over(team)};
    EXPECT(ucc_init(&asked, NULL, &lib) == UCC_OK);
    EXPECT(ucc_lib_get_attr(lib, &given) == UCC_OK && given.thread_mode == mode);
    EXPECT(ucc_context_create(lib, &with, NULL, &made) == UCC_OK && ucc_finalize(lib) == UCC_OK);
    return made;
}

static inline void begin(ucc_thread_mode_t mode)
{
    EXPECT(tutti_init(NULL, &world) == TUTTI_OK);
    context = make_context(world, mode);
}

static inline ucc_status_t await_team(ucc_team_h team)
{
    ucc_status_t status;
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS)
        continue;
    return status;
}

static inline ucc_team_h make_team(const ucc_team_params_t *params)
{
    ucc_team_h team;
    EXPECT(ucc_team_create_post(&context, 1, params, &team) == UCC_OK);
    EXPECT(await_team(team) == UCC_OK);
    return team;
}

static inline ucc_status_t await_call(ucc_coll_req_h request)
{
    while (ucc_collective_test(request) == UCC_INPROGRESS)
        ucc_context_progress(context);
    return ucc_collective_test(request);
}

static inline ucc_status_t run(ucc_coll_req_h request)
{
    EXPECT(ucc_collective_post(request) == UCC_OK);
    return await_call(request);
}

#endif
