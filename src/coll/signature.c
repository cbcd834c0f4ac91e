#include "coll/signature.h"

#include "coll/reduction.h"
#include "utils/text.h"

static unsigned field(uint64_t word, int first, int end)
{
    return (unsigned)(word >> first & (((uint64_t)1 << (end - first)) - 1));
}

int signature_root(tutti_signature_t signature)
{
    return (int)field(signature.which, SIGNATURE_ROOT_AT, SIGNATURE_MEMORY_AT);
}

tutti_op_t signature_op(tutti_signature_t signature)
{
    return (tutti_op_t)(TUTTI_SUM + field(signature.what, 0, SIGNATURE_TYPE_AT) % OP_COUNT);
}

const char *signature_code_name(int code)
{
    if (code < TUTTI_COLLECTIVE_COUNT)
        return collective_traits[code].name;
    static const char *const names[] = {"team_split", "team_create", "team_grow", "team_agree",
                                        "team_shrink"};
    return names[(size_t)(code - SIGNATURE_SPLIT) % COUNT_OF(names)];
}

/* A signature may come from a peer, so every field is brought into its range. */
call_text_t signature_describe(tutti_signature_t signature)
{
    int code = signature_code(signature);
    const collective_traits_t *traits =
        &collective_traits[code < TUTTI_COLLECTIVE_COUNT ? code : TUTTI_BARRIER];
    const type_info_t *type =
        &type_infos[field(signature.what, SIGNATURE_TYPE_AT, SIGNATURE_CODE_AT) % TYPE_COUNT];
    size_t bytes = signature.what >> SIGNATURE_BYTES_AT;
    tutti_op_t op = signature_op(signature);
    tutti_order_t order = field(signature.which, SIGNATURE_ORDER_AT, SIGNATURE_COMPRESSION_AT);
    tutti_compression_t compression =
        field(signature.which, SIGNATURE_COMPRESSION_AT, SIGNATURE_SPARE_AT) % COMPRESSION_COUNT;
    unsigned checksum =
        field(signature.which, 0, traits->rooted ? SIGNATURE_ROOT_AT : SIGNATURE_MEMORY_AT);

    char details[128] = "";
    if (traits->reduces)
        text_append(details, sizeof(details), ", %zu x %s, %s", bytes / type->size, type->name,
                    op_name(op));
    else if (traits->src != SHAPE_NONE && !traits->sizes_are_pairwise)
        text_append(details, sizeof(details), ", %zu bytes", bytes);
    if (traits->rooted)
        text_append(details, sizeof(details), ", root %d", signature_root(signature));
    if (code == SIGNATURE_GROW)
        text_append(details, sizeof(details), ", least %zu, most %u", bytes, checksum);
    else if (checksum)
        text_append(details, sizeof(details), ", %s with checksum %08x",
                    op == TUTTI_CUSTOM ? "reducer" : "counts", checksum);
    if (order_is_reproducible(order))
        text_append(details, sizeof(details), ", reproducible%s",
                    order == TUTTI_ORDER_TREE ? " tree" : "");
    if (compression)
        text_append(details, sizeof(details), ", compressed to %s", compression_name(compression));
    if (field(signature.which, SIGNATURE_MEMORY_AT, SIGNATURE_ORDER_AT))
        text_append(details, sizeof(details), ", CUDA memory");

    call_text_t result;
    text_format(result.text, sizeof(result.text), *details ? "%s(%s)" : "%s%s",
                signature_code_name(code), *details ? details + 2 : "");
    return result;
}

call_text_t message_describe(uint64_t id)
{
    call_text_t result;
    text_format(result.text, sizeof(result.text), id >> 63 ? "send(to " : "recv(from ");
    if (message_peer(id) < 0)
        text_append(result.text, sizeof(result.text), "any rank");
    else
        text_append(result.text, sizeof(result.text), "rank %d", message_peer(id));
    text_append(result.text, sizeof(result.text), ", tag %d)", message_tag(id));
    return result;
}
