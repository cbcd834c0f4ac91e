EXTRA_DIST += \
    examples/allreduce.c \
    examples/elastic.c \
    examples/finetune.py \
    examples/finetune_elastic.py \
    examples/kmeans.py \
    examples/survive.c \
    examples/team_lib.c \
    examples/tensor_parallel.c
