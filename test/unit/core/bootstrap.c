/* Start-up's waiting. */
#include <errno.h>
#include <math.h>

#include "core/bootstrap/exchange.h"
#include "unit.h"

/* A rank that is through start-up may link to one that is not, and leave the job meanwhile. */
UNIT(only_the_end_of_one_of_its_own_links_fails_start_up)
{
    static const context_hooks_t hooks;
    context_t *context = context_new(&hooks);
    assert_non_null(context);
    assert_int_equal(overlay_create(context), TUTTI_OK);
    bootstrap_t boot = {.context = context, .deadline = INFINITY, .warn_at = INFINITY};
    link_t link = {.peer = 5, .fd = -1, .out_fd = -1, .is_local = true, .error = ECONNRESET};
    list_append(&context->overlay->links, &link.link);

    link.origin = LINK_ACCEPTED;
    tutti_status_t after_later_link = bootstrap_wait(&boot, 0);
    link.origin = LINK_FROM_START_UP;
    tutti_status_t after_own_link = bootstrap_wait(&boot, 0);

    list_remove(&link.link);
    overlay_destroy(context);
    context_free(context);
    assert_int_equal(after_later_link, TUTTI_OK);
    assert_int_equal(after_own_link, TUTTI_ERR_PEER_LOST);
    assert_string_equal(error_last(), "rank 5 was lost during start-up");
}
