#include "wording.h"

#include <stdio.h>
#include <string.h>

#include "layer.h"

/* A phrase counts only after a space or at the start, and before one of the characters `followers`,
 * which leaves paths and the names of hosts alone. */
typedef struct {
    const char *tutti, *mpi, *followers;
} phrase_t;

#define CALL(tutti, mpi)        \
    {                           \
        tutti, "MPI_" mpi, "(:" \
    }
#define TYPE(tutti, mpi)              \
    {                                 \
        "x " tutti, "x MPI_" mpi, "," \
    }
#define OP(tutti, mpi)          \
    {                           \
        tutti, "MPI_" mpi, ",)" \
    }

/* These must follow the messages of the core. The first phrase that matches counts. */
static const phrase_t phrases[] = {
    {"team library", "team library", " ,"},
    {"team_create #1", "the first collective", " "},
    {"has not made this team", "has not begun a collective on this communicator", " ;."},
    {"team", "communicator", " ,;:."},
    {"barrier", "MPI_Barrier", " "},
    {"reducer with checksum", "its checksum", " "},
    {"x uint8, custom", "bytes, an op that MPI applies", ","},
    CALL("broadcast", "Bcast"),
    CALL("allreduce", "Allreduce"),
    CALL("reduce", "Reduce"),
    CALL("scan", "Scan"),
    CALL("exscan", "Exscan"),
    CALL("reduce_scatter", "Reduce_scatter_block"),
    CALL("reduce_scatterv", "Reduce_scatter"),
    CALL("allgather", "Allgather"),
    CALL("allgatherv", "Allgatherv"),
    CALL("alltoall", "Alltoall"),
    {"alltoallv", "MPI_Alltoallv", " "},
    CALL("gather", "Gather"),
    CALL("gatherv", "Gatherv"),
    CALL("scatter", "Scatter"),
    CALL("scatterv", "Scatterv"),
    TYPE("int8", "INT8_T"),
    TYPE("uint8", "UINT8_T"),
    TYPE("int16", "SHORT"),
    TYPE("uint16", "UNSIGNED_SHORT"),
    TYPE("int32", "INT"),
    TYPE("uint32", "UNSIGNED"),
    TYPE("int64", "INT64_T"),
    TYPE("uint64", "UINT64_T"),
    TYPE("float32", "FLOAT"),
    TYPE("float64", "DOUBLE"),
    TYPE("complex64", "C_FLOAT_COMPLEX"),
    TYPE("complex128", "C_DOUBLE_COMPLEX"),
    TYPE("bool", "C_BOOL"),
    OP("sum", "SUM"),
    OP("prod", "PROD"),
    OP("min", "MIN"),
    OP("max", "MAX"),
    OP("land", "LAND"),
    OP("lor", "LOR"),
    OP("lxor", "LXOR"),
    OP("band", "BAND"),
    OP("bor", "BOR"),
    OP("bxor", "BXOR"),
};

static const phrase_t *phrase_at(const char *text)
{
    for (const phrase_t *phrase = phrases; phrase < phrases + COUNT_OF(phrases); phrase++) {
        size_t length = strlen(phrase->tutti);
        if (strncmp(text, phrase->tutti, length) == 0 && strchr(phrase->followers, text[length]))
            return phrase;
    }
    return NULL;
}

/* Names in quotes are the user's. */
message_t in_mpi_words(const char *text)
{
    message_t message = {""};
    bool is_quoted = false;
    for (size_t at = 0, length = 0; text[at] && length < sizeof(message.text) - 1;) {
        bool begins_word = !is_quoted && (at == 0 || text[at - 1] == ' ');
        const phrase_t *phrase = begins_word ? phrase_at(text + at) : NULL;
        if (phrase) {
            length += (size_t)snprintf(message.text + length, sizeof(message.text) - length, "%s",
                                       phrase->mpi);
            at += strlen(phrase->tutti);
        } else {
            is_quoted ^= text[at] == '"';
            message.text[length++] = text[at++];
        }
    }
    return message;
}
