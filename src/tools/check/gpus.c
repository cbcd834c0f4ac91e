/* Checks the GPUs, alone and in pairs. */
#include <string.h>

#include "tools/check/checks.h"
#include "tools/gpu_pair.h"

enum { MAX_GPUS = 32 }; /* the bits of a tutti_gpu_t's masks */

static void check_pair(report_t *report, const tutti_gpu_t *a, const tutti_gpu_t *b)
{
    char subject[32];
    text_format(subject, sizeof(subject), "GPUs %d and %d", a->index, b->index);
    if (!(a->peers >> b->index & b->peers >> a->index & 1)) {
        report_add(report, subject, NOTE,
                   "no peer access, so calls between them take NCCL or pass through host memory");
        return;
    }
    const char *link =
        a->nvlinks >> b->index & b->nvlinks >> a->index & 1 ? "NVLink" : "PCIe peer access";
    tutti_reason_t reason;
    if (gpu_pair_test(a->index, b->index, &reason))
        report_add(report, subject, FINE, "%s, over which kernels wrote and read the right data",
                   link);
    else
        report_add(
            report, subject, FAULT,
            "the driver reports %s, but the test failed: %s. The usual causes are PCIe ACS and "
            "an IOMMU that translates; turn ACS off, or boot with iommu=pt",
            link, reason.text);
}

static void check_pairs(report_t *report, const tutti_memory_ops_t *memory)
{
    tutti_gpu_t gpus[MAX_GPUS];
    int count = 0;
    for (; count < MAX_GPUS; count++) {
        const char *problem = memory->use_device(count);
        if (problem) {
            report_add(report, "GPU pairs", FAULT, "GPU %d cannot be used: %s", count, problem);
            return;
        }
        memory->probe(&gpus[count]);
        if (gpus[count].index != count) /* the indices have wrapped round */
            break;
    }
    if (count == 1)
        report_add(report, "GPU pairs", FINE,
                   "only one GPU is visible, so there is no pair to test");
    for (int first = 0; first < count; first++)
        for (int second = first + 1; second < count; second++)
            check_pair(report, &gpus[first], &gpus[second]);
}

static void check_gpu(const tutti_lib_report_t *lib, void *arg)
{
    const tutti_memory_ops_t *memory = tutti_inspect_memory(TUTTI_MEMORY_CUDA);
    if (strcmp(lib->name, "cuda") != 0)
        return;
    if (lib->unavailable || !memory) {
        report_add(arg, "GPU", NOTE, "%s, so only host memory can be used",
                   lib->unavailable ? lib->unavailable : "no CUDA module");
        return;
    }
    void *buffer = NULL;
    const char *problem = memory->use_device(0);
    if (!problem && !(problem = memory->allocate(MIB, &buffer))) {
        problem = tutti_inspect_executor(TUTTI_MEMORY_CUDA)
                      ->reduce(&(tutti_local_reduce_t){TUTTI_FLOAT32, TUTTI_SUM, .source_count = 1,
                                                       .output_count = 1,
                                                       .sources = (const void **)&buffer,
                                                       .outputs = &buffer, .count = 16},
                               NULL);
        if (!problem && !memory->share(buffer, MIB, &(tutti_handle_t){0}))
            problem = "CUDA IPC does not work, so only threads can share a call";
        memory->release(buffer, NULL);
    }
    report_add(arg, "GPU", problem ? FAULT : FINE, "%s",
               problem ? problem : "kernels launch, and memory can be shared between processes");
    check_pairs(arg, memory);
}

void check_gpus(report_t *report)
{
    tutti_inspect_libs(check_gpu, report);
}
