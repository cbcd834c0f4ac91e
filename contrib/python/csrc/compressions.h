/* The values of the keyword `compression`, for this package and for torch_tutti. They are also
 * those of the setting COMPRESSION, which the library reads as text but takes from a call as a
 * number. */
#ifndef TUTTI_PYTHON_COMPRESSIONS_H
#define TUTTI_PYTHON_COMPRESSIONS_H

#include <Python.h>
#include <tutti.h>

/* TUTTI_COMPRESS_DEFAULT has no name, and neither has any number beyond the last format's. */
static inline const char *compression_name(int compression)
{
    switch (compression) {
    case TUTTI_COMPRESS_NONE:
        return "none";
    case TUTTI_COMPRESS_BFLOAT16:
        return "bfloat16";
    case TUTTI_COMPRESS_INT8:
        return "int8";
    case TUTTI_COMPRESS_MXFP8:
        return "mxfp8";
    default:
        return NULL;
    }
}

/* For error messages. */
#define COMPRESSION_CHOICES "'none', 'bfloat16', 'int8' or 'mxfp8'"

/* TUTTI_COMPRESS_DEFAULT if the value is not one of the names. The caller has the GIL. */
static inline tutti_compression_t compression_named(PyObject *value)
{
    for (int i = TUTTI_COMPRESS_NONE; PyUnicode_Check(value) && compression_name(i); i++)
        if (PyUnicode_CompareWithASCIIString(value, compression_name(i)) == 0)
            return (tutti_compression_t)i;
    return TUTTI_COMPRESS_DEFAULT;
}

#endif
