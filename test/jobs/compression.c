/* Compressed sums between hosts. */
#include <float.h>
#include <math.h>

#include "harness.h"
#include "model.h"
#include "reference.h"

enum { FORMATS = 3, BLOCK = 32 };

static const tutti_compression_t formats[FORMATS] = {TUTTI_COMPRESS_BFLOAT16, TUTTI_COMPRESS_INT8,
                                                     TUTTI_COMPRESS_MXFP8};
static const tutti_type_t types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT16};

static const char *hosts_of_ranks(void)
{
    return me.hosts ? me.hosts : text("%.*s", me.size, "0123456789");
}

static bool was_compressed(const tutti_team_t *team)
{
    return strstr(last_algorithm(team), "/compressed") != NULL;
}

/* ---- Bits ---- */

static void try_the_formula(void)
{
    static const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_REDUCE,
                                                     TUTTI_REDUCE_SCATTER, TUTTI_REDUCE_SCATTERV};
    static const tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG, TUTTI_SCALED_SUM};
    static const size_t counts[] = {65536, 70001, 2700003};
    char hosts[16];
    text_format(hosts, sizeof(hosts), "%s", hosts_of_ranks());
    for (size_t i = 0; i < COUNT_OF(collectives) * FORMATS * COUNT_OF(counts); i++) {
        uint64_t random = hash_mix(hash_bytes(0, hosts, strlen(hosts)), i);
        spec_t spec = model_random(random, me.size, 1);
        spec.collective = collectives[i % COUNT_OF(collectives)];
        spec.compression = formats[i % FORMATS];
        spec.hosts = hosts;
        spec.type = types[(random >> 8) % COUNT_OF(types)];
        spec.op = ops[(random >> 16) % COUNT_OF(ops)];
        spec.flags = 0;
        spec.count = counts[i / (COUNT_OF(collectives) * FORMATS)];
        if (!collective_traits[spec.collective].is_vector && spec.count > MIB)
            spec.count /= (size_t)me.size;
        /* Its counts are drawn, and may be too few to compress. */
        while (model_total_count(&spec, me.size) < counts[0])
            spec.seed++;
        OK(model_try(me.world, &spec));
        CHECK(was_compressed(me.world));
    }
}

TEST(compressed_sums_have_the_bits_of_the_formula_between_single_ranks, .ranks = {2, 3, 7},
     .on = TCP, .quick = true, .seconds = 240)
{
    try_the_formula();
}

TEST(compressed_sums_have_the_bits_of_the_formula_on_any_placement,
     .hosts = {"000111", "001122", "0110100", "01220"}, .on = TCP, .seconds = 240)
{
    try_the_formula();
}

TEST(compressed_sums_reach_any_root, .hosts = {"00112"}, .on = TCP, .quick = true)
{
    for (int root = 0; root < me.size; root++)
        OK(model_try(me.world, &(spec_t){TUTTI_REDUCE, TUTTI_FLOAT32, TUTTI_SUM, 20001, root,
                                         root % 2 ? IN_PLACE : APART,
                                         .compression = TUTTI_COMPRESS_INT8, .hosts = me.hosts}));
}

/* ---- The bound of docs/api.md ---- */

enum { COUNT = 1000 * BLOCK + 7 };

/* A block has zeros, denormals, tiny or huge values, an outlier, or sums that cancel. */
static float awkward_value(int rank, size_t i)
{
    uint64_t random = hash_mix((uint64_t)rank, i);
    double value = (double)(int64_t)random * 0x1p-63;
    switch (i / BLOCK % 8) {
    case 0:
        return rank % 2 ? 0.0F : -0.0F;
    case 1:
        return (float)ldexp(value, -149 + (int)(i / BLOCK % 25));
    case 2:
        return (float)ldexp(value, -120);
    case 3:
        return (float)ldexp(value, 123);
    case 4:
        return (float)(i % BLOCK == (size_t)rank ? 1e6 * value : value);
    case 5:
        return (float)(rank % 2 ? -1000 : 1000) + (float)value;
    default:
        return (float)value;
    }
}

/* Of one quantisation, in a block with that largest magnitude. */
static double error_bound(tutti_compression_t format, double value, double largest)
{
    if (format == TUTTI_COMPRESS_BFLOAT16)
        return fabs(value) / 256 + 0x1p-133;
    if (format == TUTTI_COMPRESS_INT8)
        return largest / 252 + 0x1p-133;
    return fabs(value) / 16 + largest / 229376 + 0x1p-133;
}

static double largest_of(const double *values, size_t length)
{
    double largest = 0;
    for (size_t i = 0; i < length; i++)
        largest = fmax(largest, fabs(values[i]));
    return largest;
}

static void check_block(tutti_compression_t format, const float *results, size_t start,
                        size_t length)
{
    const char *hosts = hosts_of_ranks();
    double exact[BLOCK] = {0};
    double bounds[BLOCK] = {0};
    for (char host = '0'; strchr(hosts, host); host++) {
        double sums[BLOCK] = {0};
        for (int rank = 0; rank < me.size; rank++)
            for (size_t i = 0; hosts[rank] == host && i < length; i++) {
                sums[i] += awkward_value(rank, start + i);
                bounds[i] += me.size * FLT_EPSILON * fabs((double)awkward_value(rank, start + i));
            }
        for (size_t i = 0; i < length; i++) {
            exact[i] += sums[i];
            bounds[i] += error_bound(format, sums[i], largest_of(sums, length));
        }
    }
    double totals[BLOCK]; /* the most that those can be which are quantised again */
    for (size_t i = 0; i < length; i++)
        totals[i] = fabs(exact[i]) + bounds[i];
    for (size_t i = 0; i < length; i++) {
        if (model_count_hosts(hosts) > 2)
            bounds[i] += error_bound(format, totals[i], largest_of(totals, length));
        AT_MOST(fabs(results[start + i] - exact[i]), bounds[i]);
        CHECK(largest_of(exact, length) > 0 || start / BLOCK % 8 > 0 || results[start + i] == 0);
    }
}

static float *sum_awkward_values(tutti_compression_t format, size_t odd_index, float odd_value)
{
    float *values = must_malloc(COUNT * sizeof(float));
    for (size_t i = 0; i < COUNT; i++)
        values[i] = i == odd_index && me.rank == 1 ? odd_value : awkward_value(me.rank, i);
    OK(tutti_allreduce(me.world, values, values, COUNT, TUTTI_FLOAT32, TUTTI_SUM,
                       TUTTI_CALL(.compression = format)));
    CHECK(was_compressed(me.world));
    all_agree(hash_bytes(0, values, COUNT * sizeof(float)));
    return values;
}

TEST(the_error_stays_within_its_bound, .ranks = {2, 7}, .hosts = {"0011", "010122"}, .on = TCP)
{
    for (int i = 0; i < FORMATS; i++) {
        float *results = sum_awkward_values(formats[i], COUNT, 0);
        for (size_t start = 0; start < COUNT; start += BLOCK)
            check_block(formats[i], results, start, window_length(COUNT, start, BLOCK));
        free(results);
    }
}

TEST(a_nan_or_infinity_stays_non_finite_and_within_its_block, .ranks = {3}, .hosts = {"0011"},
     .on = TCP)
{
    float all_ones;
    memset(&all_ones, 0xff, sizeof(all_ones));
    const float odd_values[] = {NAN, INFINITY, -INFINITY, all_ones};
    for (size_t i = 0; i < FORMATS * COUNT_OF(odd_values); i++) {
        size_t index = COUNT - 1 - i * 1234;
        float *results = sum_awkward_values(formats[i % FORMATS], index, odd_values[i / FORMATS]);
        CHECK(!isfinite(results[index]));
        for (size_t other = 0; other < COUNT; other++)
            CHECK(isfinite(results[other]) || other / BLOCK == index / BLOCK);
        free(results);
    }
}

/* ---- When a call is compressed ---- */

/* No format holds this exactly. */
#define FINE (1 + 0x1p-12F)

static bool sum_is_exact(tutti_team_t *team, size_t bytes, const tutti_call_t *how)
{
    size_t count = bytes / sizeof(float);
    float *values = must_malloc(bytes);
    for (size_t i = 0; i < count; i++)
        values[i] = FINE;
    OK(tutti_allreduce(team, values, values, count, TUTTI_FLOAT32, TUTTI_SUM, how));
    bool is_exact = values[count - 1] == FINE * (float)tutti_size(team);
    CHECK(is_exact != was_compressed(team));
    free(values);
    return is_exact;
}

TEST(small_calls_and_those_within_a_host_stay_exact, .ranks = {2, 3}, .hosts = {"0011"},
     .on = SHM | TCP)
{
    const tutti_call_t *as_int8 = TUTTI_CALL(.compression = TUTTI_COMPRESS_INT8);
    size_t least = 16 * KIB * (size_t)model_count_hosts(hosts_of_ranks());
    CHECK(sum_is_exact(me.world, MIB, NULL));
    CHECK(sum_is_exact(me.world, least - sizeof(float), as_int8));
    CHECK(sum_is_exact(me.world, least, as_int8) == (me.layout == SHM));
}

TEST(a_rule_decides_for_a_whole_call_and_not_for_its_fragments, .hosts = {"01", "0011"}, .on = TCP,
     .settings =
         "COMPRESSION=int8\nTUNE=allreduce:-1m:ucx/compressed=0; allreduce:-1m:hier/compressed=0")
{
    CHECK(sum_is_exact(me.world, MIB, NULL));
    CHECK(!sum_is_exact(me.world, 2 * MIB + sizeof(float), NULL));
}

TEST(the_setting_leaves_other_calls_alone, .ranks = {2}, .hosts = {"0011"}, .on = TCP,
     .settings = "COMPRESSION=MXFP8")
{
    CHECK(!sum_is_exact(me.world, MIB, NULL));
    CHECK(sum_is_exact(me.world, MIB, TUTTI_CALL(.compression = TUTTI_COMPRESS_NONE)));
    CHECK(sum_is_exact(me.world, MIB, TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE)));
    CHECK(sum_is_exact(me.world, MIB, TUTTI_CALL(.flags = TUTTI_REPRODUCIBLE_TREE)));
    static const spec_t others[] = {{TUTTI_ALLREDUCE, TUTTI_FLOAT64, TUTTI_SUM, .count = 50000},
                                    {TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_MAX, .count = 50000},
                                    {TUTTI_SCAN, TUTTI_FLOAT32, TUTTI_SUM, .count = 50000},
                                    {TUTTI_ALLGATHER, TUTTI_FLOAT32, .count = 50000}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        OK(model_try(me.world, &others[i]));
        CHECK(!was_compressed(me.world));
    }
    OK(tutti_team_set(me.world, "REPRODUCIBLE", "y"));
    CHECK(sum_is_exact(me.world, MIB, NULL));
}

TEST(teams_made_afterwards_inherit_the_compression, .ranks = {2}, .on = TCP)
{
    tutti_team_t *before;
    tutti_team_t *after;
    OK(tutti_team_split(me.world, 0, me.rank, &before, NULL));
    OK(tutti_team_set(me.world, "COMPRESSION", "bfloat16"));
    FAILS(tutti_team_set(me.world, "COMPRESSION", "zip"), TUTTI_ERR_ARGUMENT, "zip", "mxfp8");
    OK(tutti_team_split(me.world, 0, me.rank, &after, NULL));
    OK(tutti_team_set(me.world, "COMPRESSION", "none"));
    CHECK(sum_is_exact(me.world, MIB, NULL) && sum_is_exact(before, MIB, NULL));
    CHECK(!sum_is_exact(after, MIB, NULL));
    OK(tutti_team_destroy(before));
    OK(tutti_team_destroy(after));
}

TEST(a_call_that_cannot_be_compressed_is_refused_by_name, .ranks = {2})
{
    double x = 1;
    tutti_call_t how = *TUTTI_CALL(.compression = TUTTI_COMPRESS_INT8);
    FAILS(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT64, TUTTI_SUM, &how),
          TUTTI_ERR_UNSUPPORTED, "compression int8", "float64");
    FAILS(tutti_reduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_MAX, 0, &how),
          TUTTI_ERR_UNSUPPORTED, "compression int8", "op max");
    FAILS(tutti_scan(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM, &how), TUTTI_ERR_UNSUPPORTED,
          "tutti_scan", "compression int8");
    FAILS(tutti_broadcast(me.world, &x, 1, TUTTI_FLOAT32, 0, &how), TUTTI_ERR_UNSUPPORTED,
          "tutti_broadcast", "compression int8");
    FAILS(tutti_send(me.world, &x, 1, TUTTI_FLOAT32, 0, 0, &how), TUTTI_ERR_UNSUPPORTED,
          "tutti_send", "compression int8");
    OK(tutti_team_set(me.world, "REPRODUCIBLE", "y"));
    FAILS(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM, &how),
          TUTTI_ERR_UNSUPPORTED, "compression int8", "TUTTI_REPRODUCIBLE,");
    how.flags = TUTTI_REPRODUCIBLE_TREE;
    FAILS(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM, &how),
          TUTTI_ERR_UNSUPPORTED, "compression int8", "TUTTI_REPRODUCIBLE_TREE");
    how.compression = (tutti_compression_t)5;
    FAILS(tutti_allreduce(me.world, &x, &x, 1, TUTTI_FLOAT32, TUTTI_SUM, &how), TUTTI_ERR_ARGUMENT,
          "5 is not a compression");
    model_sum(me.world);
}

/* The odd rank has another format or none, in a call that is compressed or too small for that. */
TEST(ranks_that_differ_in_the_compression_get_a_mismatch, .ranks = {2}, .hosts = {"0011"},
     .on = SHM | TCP, .seeds = 4)
{
    size_t count = me.seed / 2 ? MIB : 1;
    float *values = calloc(count, sizeof(float));
    OK(tutti_team_set(me.world, "COMPRESSION", "int8"));
    if (me.rank == 1)
        OK(tutti_team_set(me.world, "COMPRESSION", me.seed % 2 ? "mxfp8" : "none"));
    FAILS(tutti_allreduce(me.world, values, values, count, TUTTI_FLOAT32, TUTTI_SUM, NULL),
          TUTTI_ERR_MISMATCH, "compressed to int8", me.seed % 2 ? "compressed to mxfp8" : "sum)");
    free(values);
}

TEST(only_compressed_bytes_leave_a_host, .hosts = {"01", "0011", "001122"}, .on = NETWORK)
{
    static const double bytes_of_a_float[FORMATS] = {2, 34.0 / BLOCK, 33.0 / BLOCK};
    int hosts = model_count_hosts(me.hosts);
    for (int i = 0; i < FORMATS; i++) {
        meet();
        size_t before = bytes_sent();
        meet();
        CHECK(!sum_is_exact(me.world, 16 * MIB, TUTTI_CALL(.compression = formats[i])));
        meet();
        AT_MOST(bytes_sent() - before,
                1.15 * 2 * (hosts - 1) / hosts * 4 * MIB * bytes_of_a_float[i]);
    }
}
