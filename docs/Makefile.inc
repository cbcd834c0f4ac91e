dist_man_MANS = docs/tutti.1
EXTRA_DIST += \
    docs/allreduce.png \
    docs/api.md \
    docs/architecture.md \
    docs/clusters.md \
    docs/debugging.md \
    docs/diagnose.png \
    docs/formats.md \
    docs/gpu.md \
    docs/install.md \
    docs/limits.md \
    docs/migrating.md \
    docs/mpi.md \
    docs/nccl.md \
    docs/performance.md \
    docs/python.md \
    docs/pytorch.md \
    docs/scaling.md \
    docs/settings.md \
    docs/testing.md \
    docs/training.png \
    docs/ucc.md \
    docs/watching.md
