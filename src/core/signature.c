#include "core/signature.h"

#include "plan/collective.h"
#include "utils/text.h"
#include "utils/types.h"

enum { FIELD_MASK = (1 << 20) - 1 };

tutti_signature_t signature_of(const tutti_descriptor_t *call, int code, int team_size)
{
    const collective_info_t *info = &collective_infos[call->collective];
    uint64_t what = (uint64_t)call->bytes << 16 | (uint64_t)code << 11 |
                    (call->memory == TUTTI_MEMORY_CUDA && !info->pairwise);
    if (call->op)
        what |= (uint64_t)call->type << 6 | (uint64_t)(call->op - TUTTI_SUM) << 2 |
                (uint64_t)(call->order == TUTTI_ORDER_SERIAL) << 1;
    uint64_t hash = call->op == TUTTI_CUSTOM ? hash_mix(call->element_size, call->order) : 0;
    const size_t *counts = call->src.counts ? call->src.counts : call->dst.counts;
    for (int rank = 0; counts && !info->pairwise && rank < team_size; rank++)
        hash = hash_mix(hash, counts[rank]);
    return (tutti_signature_t){what, (info->rooted ? (uint64_t)call->root << 20 : 0) |
                                         (hash & FIELD_MASK)};
}

int signature_root(tutti_signature_t signature)
{
    return (int)(signature.which >> 20 & FIELD_MASK);
}

tutti_op_t signature_op(tutti_signature_t signature)
{
    return (tutti_op_t)(TUTTI_SUM + (signature.what >> 2 & 15) % OP_COUNT);
}

const char *signature_code_name(int code)
{
    if (code < TUTTI_COLLECTIVE_COUNT)
        return collective_infos[code].name;
    return code == SIGNATURE_SPLIT ? "team_split" : "team_create";
}

call_text_t signature_describe(tutti_signature_t signature)
{
    int code = signature_code(signature);
    size_t bytes = signature.what >> 16;
    const type_info_t *type = &type_infos[(signature.what >> 6 & 31) % TYPE_COUNT];
    tutti_op_t op = signature_op(signature);
    char details[128] = "";
    const collective_info_t *info =
        code < TUTTI_COLLECTIVE_COUNT ? &collective_infos[code] : &collective_infos[TUTTI_BARRIER];
    if (info->reduces)
        text_append(details, sizeof(details), ", %zu x %s, %s", bytes / type->size, type->name,
                    op_name(op));
    else if (info->src != SHAPE_NONE && !info->pairwise)
        text_append(details, sizeof(details), ", %zu bytes", bytes);
    if (info->rooted)
        text_append(details, sizeof(details), ", root %d", signature_root(signature));
    if (signature.which & FIELD_MASK)
        text_append(details, sizeof(details), ", %s with checksum %05x",
                    op == TUTTI_CUSTOM ? "reducer" : "counts",
                    (unsigned)(signature.which & FIELD_MASK));
    text_append(details, sizeof(details), "%s%s", signature.what & 2 ? ", reproducible" : "",
                signature.what & 1 ? ", CUDA memory" : "");
    call_text_t result;
    text_format(result.text, sizeof(result.text), *details ? "%s(%s)" : "%s%s",
                signature_code_name(code), *details ? details + 2 : "");
    return result;
}
