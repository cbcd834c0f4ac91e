/* The functions of glibc 2.30 that Tutti calls, for the wheels' glibc 2.28. This comes before the
 * first line of every file, so it must include nothing of glibc's, and has only macros. */
#include <asm/unistd.h>

#define gettid() ((pid_t)syscall(__NR_gettid))

/* For a condition with default attributes. Setting the date during a wait changes its length. */
#define pthread_cond_clockwait(condition, mutex, clock, deadline)                           \
    __extension__({                                                                         \
        struct timespec now_, date_;                                                        \
        clock_gettime(clock, &now_);                                                        \
        clock_gettime(CLOCK_REALTIME, &date_);                                              \
        long long end_ = (date_.tv_sec + (deadline)->tv_sec - now_.tv_sec) * 1000000000LL + \
                         date_.tv_nsec + (deadline)->tv_nsec - now_.tv_nsec;                \
        date_.tv_sec = end_ / 1000000000;                                                   \
        date_.tv_nsec = end_ % 1000000000;                                                  \
        pthread_cond_timedwait(condition, mutex, &date_);                                   \
    })
