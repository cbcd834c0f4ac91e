#include "utils/shortage.h"

#include <string.h>

#include "unit.h"
#include "utils/buffer.h"
#include "utils/text.h"

static void assert_states(const char *page, const char *row, int amount)
{
    char words[64];
    text_format(words, sizeof(words), "%s %d", row, amount);
    if (!strstr(page, words))
        fail_msg("docs/limits.md does not say \"%s\"", words);
}

/* Errors and `tutti info --check` advise by these constants. */
UNIT(the_manual_states_the_resources_that_errors_ask_for)
{
    buffer_t page = {0};
    assert_int_equal(buffer_read_file(&page, SOURCE_FOLDER "/docs/limits.md", MIB), 0);
    assert_states(page.data, "`ulimit -n` | up to", RANK_DESCRIPTORS);
    assert_states(page.data, "`ulimit -d` | about", RANK_ADDRESS_SPACE / MIB);
    assert_states(page.data, "`pids.max` | up to", RANK_THREADS);
    buffer_free(&page);
}
