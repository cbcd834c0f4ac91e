# The tests of the drop-in, on the GPU and on the stand-in device. They are programs of their own,
# since the other tests reach NVIDIA's NCCL, or its stand-in, under the same name. They call
# functions that came with NCCL 2.28.
if WITH_NCCL_DROP_IN
if NCCL_HAS_ALL_TESTED
DROP_IN_TESTS = \
    test/gpu/drop_in/arguments.c \
    test/gpu/drop_in/calls.c \
    test/gpu/drop_in/communicators.c \
    test/gpu/drop_in/failures.c \
    test/gpu/drop_in/groups.c \
    test/gpu/drop_in/ranks.c \
    test/gpu/drop_in/ranks.h \
    test/gpu/drop_in/trials.c \
    test/gpu/drop_in/underneath.c
STAND_IN_NCCL_FOLDER = $(abs_builddir)/test/support/nccl/.libs
DROP_IN_TEST_CPPFLAGS = $(TEST_CPPFLAGS) $(NCCL_CPPFLAGS) $(CUDA_CPPFLAGS) \
    -DSTAND_IN_NCCL='"$(STAND_IN_NCCL_FOLDER)/libnccl.so.2"'

check_PROGRAMS += test/run_drop_in
test_run_drop_in_SOURCES = $(HARNESS) $(DROP_IN_TESTS)
test_run_drop_in_CPPFLAGS = $(DROP_IN_TEST_CPPFLAGS)
test_run_drop_in_LDADD = \
    nccl/libnccl.la lib/libtutti.la libplan.la libcoll.la libutils.la $(CUDA_LIBS) -lm
test_run_drop_in_LDFLAGS = -no-install

# It is linked to the drop-in's file, which would otherwise bring the plain libtutti along.
check_PROGRAMS += test/run_drop_in_stand_in
test_run_drop_in_stand_in_SOURCES = $(HARNESS) $(DROP_IN_TESTS)
test_run_drop_in_stand_in_CPPFLAGS = $(DROP_IN_TEST_CPPFLAGS) -DON_STAND_IN=1
test_run_drop_in_stand_in_LDADD = \
    test/support/cuda/libtutti.la test/support/cuda/libcuda.la test/support/cuda/libnvidia-ml.la \
    nccl/.libs/libnccl.so libplan.la libcoll.la libutils.la -lm
test_run_drop_in_stand_in_LDFLAGS = -no-install -Wl,--no-as-needed \
    -Wl,-rpath,$(abs_builddir)/nccl/.libs -Wl,-rpath,$(STAND_IN_NCCL_FOLDER)
test_run_drop_in_stand_in_DEPENDENCIES = \
    test/support/cuda/libtutti.la $(STAND_IN_LIBS) nccl/libnccl.la test/support/cuda/.libs/tutti
endif
endif
