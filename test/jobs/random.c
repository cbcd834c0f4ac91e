/* A random program. All ranks draw the same teams and calls from the seed; each draws for itself
 * when to pause and what to wait for. */
#include "model.h"

enum { TEAMS = 5, IN_FLIGHT = 12, STEPS = 400 };

typedef struct {
    tutti_request_t *request;
    model_t *model;
    int team;
} flight_t;

typedef struct {
    tutti_team_t *teams[TEAMS];
    int sizes[TEAMS];
    flight_t flights[IN_FLIGHT];
    uint64_t common, own;
} program_t;

static int draw(uint64_t *state, int bound)
{
    *state = hash_mix(*state, 1);
    return (int)((*state >> 20) % (uint64_t)bound);
}

static void land(flight_t *flight)
{
    if (!flight->request)
        return;
    OK(tutti_wait(flight->request));
    model_check(flight->model);
    model_free(flight->model);
    OK(tutti_request_free(flight->request));
    flight->request = NULL;
}

static void replace_team(program_t *program, int index)
{
    for (int i = 0; i < IN_FLIGHT; i++)
        if (program->flights[i].team == index)
            land(&program->flights[i]);
    OK(tutti_team_destroy(program->teams[index]));
    program->teams[index] = NULL;
    int ranks[MAX_TEST_RANKS] = {0};
    for (int i = 0; i < me.size; i++) {
        int other = draw(&program->common, i + 1);
        ranks[i] = ranks[other];
        ranks[other] = i;
    }
    int size = program->sizes[index] = 1 + draw(&program->common, me.size);
    int place = 0;
    while (ranks[place] != me.rank)
        place++;
    if (draw(&program->common, 2))
        OK(tutti_team_split(me.world, place < size ? 7 : -1, place, &program->teams[index], NULL));
    else if (place < size)
        OK(tutti_team_create(me.world, ranks, size, &program->teams[index], NULL));
    CHECK(tutti_rank(program->teams[index]) == (place < size ? place : -1));
}

static void make_call(program_t *program, int index)
{
    draw(&program->common, 2);
    spec_t spec = model_random(program->common, program->sizes[index], 600 * KIB);
    flight_t *flight = &program->flights[draw(&program->own, IN_FLIGHT)];
    if (!program->teams[index])
        return;
    if (draw(&program->own, 4) == 0) {
        OK(model_try(program->teams[index], &spec));
        return;
    }
    land(flight);
    *flight = (flight_t){.model = model_new(program->teams[index], &spec), .team = index};
    OK(model_call(flight->model, &flight->request, NULL, NULL));
}

static void run_program(uint64_t seed)
{
    program_t program = {{me.world}, {me.size}, .common = hash_mix(seed, me.layout)};
    program.own = hash_mix(program.common, (uint64_t)me.rank);
    for (int i = 1; i < TEAMS; i++)
        replace_team(&program, i);
    for (int step = 0; step < STEPS; step++) {
        int index = draw(&program.common, TEAMS);
        if (index > 0 && draw(&program.common, 12) == 0)
            replace_team(&program, index);
        else
            make_call(&program, index);
        if (draw(&program.own, 40) == 0)
            nap(draw(&program.own, 50) * 1e-4);
    }
    for (int i = 0; i < IN_FLIGHT; i++)
        land(&program.flights[i]);
    for (int i = 1; i < TEAMS; i++)
        OK(tutti_team_destroy(program.teams[i]));
}

TEST(a_random_program_matches_the_serial_model, .ranks = {2, 5}, .hosts = {"00112", "0101"},
     .on = SHM | UCX | TCP | THREADS, .seeds = 4, .quick = true)
{
    run_program((uint64_t)me.seed);
}

/* The pools of staging and scratch grow with the most that calls in flight have ever needed, up to
 * their limits. That adds 25 MiB in the first 20 programs, and later a ring of 4 MiB now and then.
 * So the programs are counted and not timed: a slow machine would still be filling its pools. */
TEST(a_soak_of_random_programs_leaves_memory_flat, .hosts = {"001"}, .on = TCP)
{
    int programs = me.soak ? 5000 : 60;
    long memory = 0;
    int descriptors = 0;
    for (int program = 0; program < programs; program++) {
        text_format(me.doing, sizeof(me.doing), "program %d", program);
        run_program(100 + (uint64_t)program);
        if (program < programs * 3 / 4) {
            memory = (long)max_size((size_t)memory, (size_t)memory_in_use());
            descriptors = open_descriptors();
        }
    }
    AT_MOST(memory_in_use() - memory, 16 << 10);
    AT_MOST(open_descriptors(), descriptors);
    meet();
}
