/* Rewrites a job's dumps as the pickles that PyTorch's torchfrtrace reads. */
#ifndef TOOLS_DIAGNOSE_TORCH_EXPORT_H
#define TOOLS_DIAGNOSE_TORCH_EXPORT_H

#include "tools/diagnose/dumps.h"

/* Writes FOLDER/trace_RANK for each dump. */
void torch_export(const job_t *job, const char *folder);

#endif
