#include "run.h"

#include "faults.h"
#include "newcomers.h"

team_t *run_split(int first, int stride)
{
    int *ranks = run_new((size_t)job.config.founders * sizeof(int)), size = 0;
    for (int rank = first; rank < job.config.founders; rank += stride)
        ranks[size++] = rank;
    team_t *team = team_new(hash_mix(4, (uint64_t)random_below(INT32_MAX)), ranks, size, NULL);
    for (int rank = 0; rank < size; rank++) {
        process_t *process = job_process_of(ranks[rank]);
        memory_charge(&process->memory);
        member_add(process, team);
    }
    memory_charge(NULL);
    return team;
}

team_t *run_begin(const job_config_t *config, program_t program)
{
    TRACE("%d ranks, %d on each host; a hop takes %.2g s, and the silence limit is %.2f s",
          config->founders, config->ranks_per_host, config->network.hop,
          config->network.silence_limit);
    faults_begin();
    ledger_begin();
    job_begin(config);
    newcomers_begin();
    FOR_EACH_PROCESS (process)
        process->program = program;
    return run_split(0, 1);
}

const char *run_end(void)
{
    job_end();
    newcomers_end();
    memory_end_run();
    return failure();
}
