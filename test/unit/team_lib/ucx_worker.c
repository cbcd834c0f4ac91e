/* Opening UCX's worker, on a host whose RDMA ports and GPU driver exist only in a mock sysfs. */
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include "exhaustion.h"
#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/defaults.h"
#include "team_lib/ucx/setup/rdma.h"
#include "team_lib/ucx/setup/reserve.h"
#include "team_lib/ucx/setup/versions.h"
#include "unit.h"
#include "utils/text.h"

static char logged[4096];

PRINTF_LIKE(3, 4)
static void keep_log(const tutti_job_t *job, tutti_log_level_t level, const char *format, ...)
{
    (void)job;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    if (level <= TUTTI_LOG_WARN)
        text_append(logged, sizeof(logged), "%s\n", line);
}

static tutti_job_t new_job(void)
{
    static const tutti_services_t services = {.log = keep_log};
    static const tutti_locality_t localities[2];
    static const tutti_rail_t rails[] = {{"lo", {[10] = 0xff, 0xff, 127, 0, 0, 1}, true},
                                         {"eth1", {[10] = 0xff, 0xff, 10, 8, 0, 2}, true}};
    if (!ucx_services)
        complaints_capture_log();
    ucx_services = &services;
    *logged = '\0';
    return (tutti_job_t){.size = 4,
                         .host_count = 2,
                         .host_size = 2,
                         .localities = localities,
                         .interfaces = "lo",
                         .rail_count = 1,
                         .rails = rails};
}

static void shell(const char *script)
{
    char whole[2048];
    text_format(whole, sizeof(whole),
                "set -e; port() { p=/sys/class/infiniband/$1; mkdir -p $p/ports/1 $p/device\n"
                "echo \"$2\" >$p/ports/1/state; ln -s ../drivers/$3 $p/device/driver; }\n%s",
                script);
    assert_int_equal(system(whole), 0); /* NOLINT(cert-env33-c) */
}

/* With a network of its own, no RDMA port and no kernel module. */
static tutti_job_t enter_mock_host(void)
{
    if (unshare(CLONE_NEWNS | CLONE_NEWNET) != 0) {
        print_message("namespaces need root\n");
        skip();
    }
    assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
    shell("ip link set lo up; ip link add eth1 type veth peer name eth2; mount -t sysfs none /sys\n"
          "mount -t tmpfs none /sys/class; mount -t tmpfs none /sys/module\n"
          "mkdir /sys/class/net; ln -s /sys/devices/virtual/net/* /sys/class/net");
    return new_job();
}

/* What UCX prints about the worker's devices. */
static char resources[8192];

static worker_t try_worker(const tutti_job_t *job, int rail, const worker_setting_t *settings)
{
    worker_t worker;
    tutti_reason_t reason;
    worker_wishes_t wishes = {.rail = rail, .settings = settings, .event_fd = epoll_create1(0)};
    complaints_log_for(job);
    if (!worker_open(&worker, job, &wishes, &reason))
        fail_msg("%s", reason.text);
    FILE *stream = fmemopen(resources, sizeof(resources), "w");
    ucp_context_print_info(worker.context, stream);
    fclose(stream);
    worker_close(&worker);
    complaints_log_for(NULL);
    close(wishes.event_fd);
    return worker;
}

UNIT(a_wished_setting_counts_only_if_ucx_knows_it_and_the_user_agrees)
{
    tutti_job_t job = new_job();
    const worker_setting_t known[] = {{"RNDV_SCHEME", "get_zcopy"}, {0}};
    assert_true(try_worker(&job, 0, known).has_settings);
    assert_false(try_worker(&job, 0, (worker_setting_t[]){{"NO_SUCH", "y"}, {0}}).has_settings);
    setenv("UCX_RNDV_SCHEME", "put_zcopy", true);
    assert_false(try_worker(&job, 0, known).has_settings);
    unsetenv("UCX_RNDV_SCHEME");
    assert_string_equal(logged, "");
}

static void note_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint, (void)status;
    *(bool *)arg = true;
}

static void take_steps(const worker_t *worker, int steps)
{
    for (int step = 0; step < steps; step++) {
        ucp_worker_progress(worker->ucp);
        usleep(200);
    }
}

/* Connects to the other end, perhaps after waiting for its word, and takes that many steps. */
static ucp_ep_h connect_over(int fd, worker_t *worker, bool waits, int steps, bool *failed)
{
    static tutti_job_t job;
    job = new_job();
    complaints_log_for(&job);
    worker_wishes_t wishes = {.event_fd = epoll_create1(0)};
    ucp_address_t *own;
    size_t bytes;
    uint64_t other[128];
    assert_true(worker_open(worker, &job, &wishes, &(tutti_reason_t){""}));
    assert_int_equal(ucp_worker_get_address(worker->ucp, &own, &bytes), UCS_OK);
    assert_true(write(fd, own, bytes) > 0 && read(fd, other, sizeof(other)) > 0);
    ucp_worker_release_address(worker->ucp, own);
    assert_true(!waits || read(fd, &(char){0}, 1) == 1);
    usleep(5000); /* for UCX's thread to accept the other's connection */
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (const ucp_address_t *)other,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {note_error, failed}};
    ucp_ep_h endpoint;
    assert_int_equal(ucp_ep_create(worker->ucp, &params, &endpoint), UCS_OK);
    ucs_status_ptr_t request = ucp_tag_send_nbx(endpoint, "", 1, 0, &(ucp_request_param_t){0});
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    take_steps(worker, steps);
    return endpoint;
}

/* With UCX_TCP_MAX_POLL=16, a UCX that has its assertions aborts here. */
UNIT(a_peer_may_die_while_both_ends_connect)
{
    int noticed = 0; /* UCX misses one in some hundreds, which the monitor does not */
    for (int round = 0; round < 25; round++) {
        int pair[2];
        worker_t worker;
        bool failed = false;
        assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
        pid_t child = fork();
        if (child == 0) {
            close(pair[0]);
            connect_over(pair[1], &worker, false, 4, &failed);
            _exit(write(pair[1], "", 1) == 1 && read(pair[1], &(char){0}, 1) == 0);
        }
        close(pair[1]);
        ucp_ep_h endpoint = connect_over(pair[0], &worker, true, round % 5, &failed);
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
        for (int step = 0; step < 200 && !failed; step++)
            take_steps(&worker, 1);
        noticed += failed;
        ucs_status_ptr_t request = ucp_ep_close_nbx(
            endpoint, &(ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                             .flags = UCP_EP_CLOSE_FLAG_FORCE});
        take_steps(&worker, 2);
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
        worker_close(&worker);
        complaints_log_for(NULL);
        close(pair[0]);
    }
    assert_true(noticed > 12);
}

static void freeze_address_space(void)
{
    char line[256];
    FILE *sizes = fopen("/proc/self/statm", "r");
    assert_non_null(fgets(line, sizeof(line), sizes));
    fclose(sizes);
    struct rlimit limit = {strtoul(line, NULL, 10) * (size_t)getpagesize(), RLIM_INFINITY};
    assert_int_equal(setrlimit(RLIMIT_AS, &limit), 0);
}

static void close_endpoint_without_memory(bool has_spent_reserve)
{
    int ends[2];
    char path[32];
    assert_int_equal(pipe(ends), 0);
    text_format(path, sizeof(path), "/proc/self/fd/%d", ends[0]); /* it then connects to itself */
    int fd = open(path, O_RDWR);
    reserve_intercept();
    assert_true(reserve_is_ready());
    worker_t workers[2];
    ucp_ep_h endpoints[2];
    for (int i = 0; i < 2; i++)
        endpoints[i] = connect_over(fd, &workers[i], false, 50, &(bool){false});
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_close_nbx(endpoints[0], &force); /* it sets up what the workers share */
    if (has_spent_reserve)
        munmap(atomic_exchange(&reserve_held, NULL), RESERVE_BYTES);
    freeze_address_space();
    use_up_memory();
    ucp_ep_close_nbx(endpoints[1], &force);
}

/* UCX aborts if it cannot add the endpoint to a hash table. */
UNIT(an_endpoint_closes_though_no_memory_is_left)
{
    if (dlsym(RTLD_DEFAULT, "__sanitizer_get_allocated_size")) {
        print_message("a sanitizer's malloc ends the process when it fails\n");
        skip();
    }
    for (int has_spent_reserve = 0; has_spent_reserve < 2; has_spent_reserve++) {
        pid_t child = fork();
        if (child == 0) {
            close_endpoint_without_memory(has_spent_reserve);
            _exit(0);
        }
        int how;
        assert_int_equal(waitpid(child, &how, 0), child);
        assert_int_equal(how, 0);
    }
}

UNIT(a_rail_has_only_its_own_interface)
{
    tutti_job_t job = enter_mock_host();
    shell("ip address add 10.7.0.1/24 dev eth1; ip address add 10.8.0.2/24 dev eth1\n"
          "ip link set eth1 up; ip link set eth2 up");
    job.rail_count = 2;
    job.interfaces = "lo,eth1";
    for (int rail = 0; rail < 2; rail++) {
        try_worker(&job, rail, NULL);
        assert_non_null(strstr(resources, rail ? "tcp/eth1" : "tcp/lo"));
        assert_null(strstr(resources, rail ? "tcp/lo" : "tcp/eth1"));
    }
}

UNIT(efa_is_polled)
{
    tutti_job_t job = enter_mock_host();
    shell("port mlx5_0 '4: ACTIVE' mlx5_core");
    assert_true(try_worker(&job, 0, NULL).can_sleep);
    shell("port rdmap0s6 '4: ACTIVE' efa");
    assert_int_equal(try_worker(&job, 0, NULL).can_sleep, !version_has_efa());
    job.interfaces_chosen = true;
    assert_true(try_worker(&job, 0, NULL).can_sleep);
}

UNIT(tcp_beside_an_rdma_port_that_is_up_gets_one_warning_for_a_host)
{
    tutti_job_t job = enter_mock_host();
    shell("port mlx5_0 '1: DOWN' mlx5_core");
    assert_false(rdma_has_allowed_ports(&job));
    rdma_check_carriers(&job, "tcp/eth0");
    shell("port mlx5_1 '4: ACTIVE' mlx5_core");
    assert_true(rdma_has_allowed_ports(&job));
    rdma_check_carriers(&job, "rc_mlx5/mlx5_1:1, tcp/eth0");
    job.rank = 1;
    rdma_check_carriers(&job, "tcp/eth0");
    job.rank = 0;
    job.interfaces_chosen = true;
    rdma_check_carriers(&job, "tcp/eth0");
    assert_string_equal(logged, "");
    job.interfaces_chosen = false;
    rdma_check_carriers(&job, "tcp/eth0, tcp/eth1");
    assert_non_null(strstr(logged, "(mlx5_1:1), but UCX chose tcp/eth0, tcp/eth1"));
}

static void assert_ports(const tutti_job_t *job, const char *wanted)
{
    char list[128] = "";
    rdma_add_ports(job, list, sizeof(list));
    assert_string_equal(list, wanted);
}

UNIT(ranks_share_out_rdma_ports_that_are_alike)
{
    tutti_job_t job = enter_mock_host();
    shell("port a '4: ACTIVE' mlx5_core; port b '4: ACTIVE' mlx5_core; cd /sys/class/infiniband\n"
          "echo 1023 >a/device/local_cpulist; echo 0-1022 >b/device/local_cpulist");
    assert_ports(&job, "b:1");
    job.host_size = 1;
    assert_ports(&job, "a:1,b:1");
    job.host_size = 2;
    shell("echo '200 Gb/sec' >/sys/class/infiniband/a/ports/1/rate");
    assert_ports(&job, "a:1,b:1");
}

UNIT(gpudirect_needs_peer_memory_or_dma_buf)
{
    enter_mock_host();
    struct utsname system;
    uname(&system);
    bool has_dma_buf = version_has_dma_buf() && strverscmp(system.release, "5.12") >= 0;
    shell("mkdir /sys/module/nvidia; echo OE >/sys/module/nvidia/taint");
    assert_false(rdma_has_gpudirect());
    shell("port mlx5_0 '4: ACTIVE' mlx5_core");
    assert_int_equal(rdma_has_gpudirect(), has_dma_buf);
    shell("echo POE >/sys/module/nvidia/taint");
    assert_false(rdma_has_gpudirect());
    shell("mkdir /sys/module/nvidia_peermem");
    assert_true(rdma_has_gpudirect());
}

/* The lines are logged as UCX's verbs code does, which cannot run without the hardware. */
UNIT(a_lack_of_locked_memory_or_descriptors_gets_advice)
{
    tutti_job_t job = new_job();
    assert_string_equal(complaints_advice(), "");
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){4, limit.rlim_max});
    const char *advice = complaints_advice();
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_non_null(strstr(advice, "ulimit -n"));
    getrlimit(RLIMIT_MEMLOCK, &limit);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, limit.rlim_max});
    complaints_log_for(&job);
    ucs_log_dispatch(__FILE__, __LINE__, __func__, UCS_LOG_LEVEL_ERROR,
                     &(ucs_log_component_config_t){.log_level = UCS_LOG_LEVEL_WARN},
                     "ibv_reg_mr(length=1048576) failed: Cannot allocate memory");
    complaints_log_for(NULL);
    setrlimit(RLIMIT_MEMLOCK, &limit);
    assert_non_null(strstr(complaints_advice(), "ulimit -l"));
    assert_non_null(strstr(logged, "ulimit -l"));
}
