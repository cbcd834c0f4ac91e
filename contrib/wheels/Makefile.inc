EXTRA_DIST += \
    contrib/wheels.sh \
    contrib/wheels/carry.py \
    contrib/wheels/extension.py \
    contrib/wheels/guard.c
