#include "coll/signature.h"

#include "utils/text.h"
#include "utils/types.h"

int signature_root(tutti_signature_t signature)
{
    return (int)(signature.which >> 20 & SIGNATURE_FIELD);
}

tutti_op_t signature_op(tutti_signature_t signature)
{
    return (tutti_op_t)(TUTTI_SUM + (signature.what >> 2 & 15) % OP_COUNT);
}

const char *signature_code_name(int code)
{
    if (code < TUTTI_COLLECTIVE_COUNT)
        return collective_traits[code].name;
    return code == SIGNATURE_SPLIT ? "team_split" : "team_create";
}

call_text_t signature_describe(tutti_signature_t signature)
{
    int code = signature_code(signature);
    size_t bytes = signature.what >> 16;
    const type_info_t *type = &type_infos[(signature.what >> 6 & 31) % TYPE_COUNT];
    tutti_op_t op = signature_op(signature);
    char details[128] = "";
    const collective_traits_t *info = code < TUTTI_COLLECTIVE_COUNT
                                          ? &collective_traits[code]
                                          : &collective_traits[TUTTI_BARRIER];
    if (info->reduces)
        text_append(details, sizeof(details), ", %zu x %s, %s", bytes / type->size, type->name,
                    op_name(op));
    else if (info->src != SHAPE_NONE && !info->sizes_are_pairwise)
        text_append(details, sizeof(details), ", %zu bytes", bytes);
    if (info->rooted)
        text_append(details, sizeof(details), ", root %d", signature_root(signature));
    if (signature.which & SIGNATURE_FIELD)
        text_append(details, sizeof(details), ", %s with checksum %05x",
                    op == TUTTI_CUSTOM ? "reducer" : "counts",
                    (unsigned)(signature.which & SIGNATURE_FIELD));
    text_append(details, sizeof(details), "%s%s", signature.what & 2 ? ", reproducible" : "",
                signature.what & 1 ? ", CUDA memory" : "");
    call_text_t result;
    text_format(result.text, sizeof(result.text), *details ? "%s(%s)" : "%s%s",
                signature_code_name(code), *details ? details + 2 : "");
    return result;
}
