#include "reference.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "utils/types.h"

typedef struct {
    int exponent_bits, fraction_bits;
    double largest;
    bool has_infinity, saturates;
} format_t;

static const format_t formats[] = {{4, 3, 448, false, true},
                                   {5, 2, 57344, true, true},
                                   {5, 10, 65504, true, false},
                                   {8, 7, 0x1.fep127, true, false}};

bool reference_is_float(tutti_type_t type)
{
    return type >= TUTTI_FLOAT8_E4M3 && type <= TUTTI_COMPLEX128;
}

static bool is_double(tutti_type_t type)
{
    return type == TUTTI_FLOAT64 || type == TUTTI_COMPLEX128;
}

static size_t parts_of(tutti_type_t type)
{
    return type == TUTTI_COMPLEX64 || type == TUTTI_COMPLEX128 ? 2 : 1;
}

/* ---- Floats ---- */

double reference_decode(tutti_type_t type, const void *from)
{
    double wide;
    float single;
    if (is_double(type))
        return *(double *)memcpy(&wide, from, sizeof(wide));
    if (type > TUTTI_BFLOAT16)
        return *(float *)memcpy(&single, from, sizeof(single));
    const format_t *format = &formats[type - TUTTI_FLOAT8_E4M3];
    unsigned bits = 0;
    memcpy(&bits, from, type_infos[type].size);
    int top = (1 << format->exponent_bits) - 1;
    int one = 1 << format->fraction_bits;
    int exponent = (int)(bits >> format->fraction_bits) & top;
    int fraction = (int)bits & (one - 1);
    double value =
        ldexp(exponent ? one + fraction : 2 * fraction, exponent - top / 2 - format->fraction_bits);
    if (exponent == top && (format->has_infinity || fraction == one - 1))
        value = fraction ? NAN : INFINITY;
    return bits >> (format->exponent_bits + format->fraction_bits) ? -value : value;
}

static unsigned encode_magnitude(const format_t *format, double value)
{
    int top = (1 << format->exponent_bits) - 1;
    unsigned infinity = (unsigned)top << format->fraction_bits;
    if (isnan(value))
        return infinity | ((1U << format->fraction_bits) - 1);
    if (isinf(value) && format->has_infinity)
        return infinity;
    value = format->saturates ? fmin(value, format->largest) : value;
    int least = 1 - top / 2;
    int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
    double steps = nearbyint(ldexp(value, format->fraction_bits - exponent));
    if (ldexp(steps, exponent - format->fraction_bits) > format->largest)
        return infinity;
    return ((unsigned)(exponent - least) << format->fraction_bits) + (unsigned)steps;
}

void reference_encode(tutti_type_t type, double value, void *to)
{
    if (is_double(type)) {
        memcpy(to, &value, sizeof(value));
    } else if (type > TUTTI_BFLOAT16) {
        memcpy(to, &(float){(float)value}, sizeof(float));
    } else {
        const format_t *format = &formats[type - TUTTI_FLOAT8_E4M3];
        unsigned bits = encode_magnitude(format, fabs(value)) |
                        (signbit(value) ? 1U : 0)
                            << (format->exponent_bits + format->fraction_bits);
        memcpy(to, &bits, type_infos[type].size);
    }
}

/* One operation on floats, done in double and rounded, equals the operation done in float. */
static double rounded(tutti_type_t type, double value)
{
    return is_double(type) ? value : (float)value;
}

static double extreme(double a, double b, bool least)
{
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_less = a == b ? signbit(a) != 0 : a < b;
    return a_is_less == least ? a : b;
}

static void combine_floats(tutti_type_t type, tutti_op_t op, double *sum, const double *next)
{
    if (op == TUTTI_MIN || op == TUTTI_MAX) {
        sum[0] = extreme(sum[0], next[0], op == TUTTI_MIN);
    } else if (op == TUTTI_PROD && parts_of(type) == 2) {
        double real = rounded(type, sum[0] * next[0]) - rounded(type, sum[1] * next[1]);
        sum[1] = rounded(type, rounded(type, sum[0] * next[1]) + rounded(type, sum[1] * next[0]));
        sum[0] = rounded(type, real);
    } else {
        for (size_t part = 0; part < parts_of(type); part++)
            sum[part] =
                rounded(type, op == TUTTI_PROD ? sum[part] * next[part] : sum[part] + next[part]);
    }
}

typedef struct {
    tutti_type_t type;
    tutti_op_t op;
    bool as_tree;
    const void *const *sources;
    const tutti_scale_t *scales;
} operands_t;

static void load_floats(const operands_t *operands, int source, size_t at, double *value)
{
    tutti_type_t type = operands->type;
    size_t part_bytes = type_infos[type].size / parts_of(type);
    for (size_t part = 0; part < parts_of(type); part++) {
        value[part] = reference_decode(type, (const char *)operands->sources[source] + at +
                                                 part * part_bytes);
        if (operands->op == TUTTI_SCALED_SUM)
            value[part] = rounded(type, value[part] * rounded(type, operands->scales[source].real));
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): as the orders are defined */
static void reduce_range(const operands_t *operands, int first, int count, size_t at, double *sum)
{
    if (count == 1) {
        load_floats(operands, first, at, sum);
        return;
    }
    int left = operands->as_tree ? 1 : count - 1;
    while (2 * left < count)
        left *= 2;
    double right[2] = {0};
    reduce_range(operands, first, left, at, sum);
    reduce_range(operands, first + left, count - left, at, right);
    combine_floats(operands->type, operands->op, sum, right);
}

static void reduce_floats(const operands_t *operands, int count, size_t at, char *out)
{
    tutti_type_t type = operands->type;
    size_t part_bytes = type_infos[type].size / parts_of(type);
    double sum[2] = {0};
    if (count > 0)
        reduce_range(operands, 0, count, at, sum);
    for (size_t part = 0; part < parts_of(type); part++)
        reference_encode(type,
                         operands->op == TUTTI_AVG ? rounded(type, sum[part] / count) : sum[part],
                         out + at + part * part_bytes);
}

/* ---- Compression ---- */

enum { BLOCK = 32 };

static double nearest(tutti_type_t type, double value)
{
    uint64_t bits;
    reference_encode(type, value, &bits);
    return reference_decode(type, &bits);
}

static double int8_scale(double largest)
{
    double quotient = (float)(largest / 127);
    double step = ldexp(1, quotient < 0x1p-126 ? -133 : ilogb(quotient) - 7);
    return fmax(ceil(quotient / step), 1) * step;
}

static double mxfp8_scale(double largest)
{
    int exponent = largest < 0x1p-119 ? -127 : ilogb(largest) - 8;
    return ldexp(1, largest > ldexp(448, exponent) ? exponent + 1 : exponent);
}

static void quantise_block(tutti_compression_t format, float *values, size_t count)
{
    double largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = isfinite(values[i]) ? fmax(largest, fabsf(values[i])) : INFINITY;
    for (size_t i = 0; i < count; i++) {
        if (format == TUTTI_COMPRESS_BFLOAT16) {
            values[i] = (float)nearest(TUTTI_BFLOAT16, values[i]);
        } else if (isinf(largest)) {
            values[i] = NAN;
        } else if (format == TUTTI_COMPRESS_INT8) {
            double scale = int8_scale(largest);
            values[i] = (float)((double)lrintf((float)(values[i] / scale)) * scale);
        } else {
            double scale = mxfp8_scale(largest);
            values[i] = (float)(nearest(TUTTI_FLOAT8_E4M3, values[i] / scale) * scale);
        }
    }
}

void reference_quantise(tutti_compression_t format, float *values, size_t count)
{
    for (size_t at = 0; at < count; at += BLOCK)
        quantise_block(format, values + at, count - at < BLOCK ? count - at : BLOCK);
}

static void add_host(const operands_t *operands, const char *hosts, char host, size_t start,
                     size_t count, float *sums)
{
    for (size_t i = 0; i < count; i++) {
        sums[i] = -0.0F;
        for (int rank = 0; hosts[rank]; rank++) {
            double value[2];
            if (hosts[rank] != host)
                continue;
            load_floats(operands, rank, (start + i) * type_infos[operands->type].size, value);
            sums[i] += (float)value[0];
        }
    }
}

void reference_compressed_sum(const reference_compression_t *how, tutti_type_t type, tutti_op_t op,
                              const void *const *sources, const tutti_scale_t *scales, size_t count,
                              void *out)
{
    const operands_t operands = {type, op, false, sources, scales};
    float divisor = op == TUTTI_AVG ? (float)strlen(how->hosts) : 1;
    for (size_t start = 0; start < count; start += BLOCK) {
        size_t length = count - start < BLOCK ? count - start : BLOCK;
        float total[BLOCK] = {0};
        float sums[BLOCK];
        for (const char *host = how->hosts; *host; host++) {
            if (strchr(how->hosts, *host) != host)
                continue;
            add_host(&operands, how->hosts, *host, start, length, sums);
            quantise_block(how->format, sums, length);
            for (size_t i = 0; i < length; i++)
                total[i] = host == how->hosts ? sums[i] : total[i] + sums[i];
        }
        if (how->quantises_total)
            quantise_block(how->format, total, length);
        for (size_t i = 0; i < length; i++)
            reference_encode(type, total[i] / divisor,
                             (char *)out + (start + i) * type_infos[type].size);
    }
}

/* ---- Integers ---- */

static __int128 load_integer(tutti_type_t type, const char *from)
{
    uint64_t bits = 0;
    int unused = 64 - 8 * (int)type_infos[type].size;
    memcpy(&bits, from, type_infos[type].size);
    if (type == TUTTI_BOOL || type % 2)
        return bits;
    return (int64_t)(bits << unused) >> unused;
}

static __int128 combine_integers(tutti_op_t op, __int128 a, __int128 b)
{
    switch (op) {
    case TUTTI_PROD:
        return (uint64_t)((uint64_t)a * (uint64_t)b);
    case TUTTI_MIN:
        return a < b ? a : b;
    case TUTTI_MAX:
        return a > b ? a : b;
    case TUTTI_LAND:
    case TUTTI_BAND:
        return a & b;
    case TUTTI_LOR:
    case TUTTI_BOR:
        return a | b;
    case TUTTI_LXOR:
    case TUTTI_BXOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static void reduce_integers(tutti_type_t type, tutti_op_t op, const void *const *sources,
                            const tutti_scale_t *scales, int count, size_t at, char *out)
{
    bool logical = type == TUTTI_BOOL || (op >= TUTTI_LAND && op <= TUTTI_LXOR);
    __int128 sum = 0;
    for (int source = 0; source < count; source++) {
        __int128 next = load_integer(type, (const char *)sources[source] + at);
        next = logical ? next != 0 : next;
        if (op == TUTTI_SCALED_SUM)
            next = combine_integers(TUTTI_PROD, next, scales[source].whole);
        sum = source == 0 ? next : combine_integers(op, sum, next);
    }
    if (op == TUTTI_WRAPPED_AVG)
        sum = load_integer(type, (const char *)&(uint64_t){(uint64_t)sum});
    bool divides = op == TUTTI_AVG || op == TUTTI_WRAPPED_AVG;
    uint64_t bits = (uint64_t)(divides && count ? sum / count : logical ? sum != 0 : sum);
    memcpy(out + at, &bits, type_infos[type].size);
}

void reference_reduce_as(bool as_tree, tutti_type_t type, tutti_op_t op, const void *const *sources,
                         const tutti_scale_t *scales, int source_count, size_t count, void *out)
{
    const operands_t operands = {type, op, as_tree, sources, scales};
    for (size_t at = 0; at < count * type_infos[type].size; at += type_infos[type].size) {
        if (reference_is_float(type))
            reduce_floats(&operands, source_count, at, out);
        else
            reduce_integers(type, op, sources, scales, source_count, at, out);
    }
}

size_t reference_compare(tutti_type_t type, const void *a, const void *b, size_t count, bool strict)
{
    size_t bytes = type_infos[type].size / parts_of(type);
    if (count == 0 || memcmp(a, b, count * type_infos[type].size) == 0)
        return count;
    for (size_t i = 0; i < count * parts_of(type); i++) {
        const char *left = (const char *)a + i * bytes;
        const char *right = (const char *)b + i * bytes;
        if (memcmp(left, right, bytes) == 0)
            continue;
        if (!reference_is_float(type))
            return i;
        double x = reference_decode(type, left);
        double y = reference_decode(type, right);
        if (!(isnan(x) && isnan(y)) && (strict || x != y))
            return i / parts_of(type);
    }
    return count;
}
