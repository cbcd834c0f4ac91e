/* Faults, which strike at a chosen message, and what they excuse. */
#ifndef SIMULATOR_FAULTS_H
#define SIMULATOR_FAULTS_H

#include "process.h"

typedef enum {
    FAULT_KILL,
    FAULT_KILL_HOST, /* all its ranks, while its kernel lives on */
    FAULT_STOP,
    FAULT_STOP_ALL, /* a scheduler suspends the job, and resumes its ranks one by one */
    FAULT_RESET,    /* of one connection */
    FAULT_DELAY,    /* an outage that is too short to end a link */
    FAULT_DEAF,     /* a host hears no other */
    FAULT_MUTE,     /* no other hears it */
    FAULT_ONE_WAY,  /* one host does not hear one other */
    FAULT_PARTITION,
    FAULT_FIREWALL, /* between two sides */
    FAULT_BAD_RULE, /* a firewall between two hosts */
    FAULT_KINDS
} fault_kind_t;

void faults_begin(void);
/* It strikes just before the job's message of that number, at its sender or anywhere. */
void faults_plan(fault_kind_t kind, long message);
/* The process is stopped for `seconds`, or killed if that is 0, after so many more messages from
 * when it has seen a proposal for the team. */
void faults_plan_for_voter(process_t *process, uint64_t team, int messages, double seconds);
/* Drops the faults that have not struck. */
void faults_cancel(void);
void faults_before_send(process_t *sender, socket_t *socket);

/* These strike now. `seconds` may be INFINITY. */
void fault_stop(process_t *process, double seconds);
void fault_outage(outage_t outage, double seconds);

/* When the last fault that ends has ended, or will. */
double faults_over_at(void);
/* From when on the network has been the same, and the ranks have had the time to notice what is
 * wrong with it. It may be in the future. */
double faults_settled_at(void);
/* Whether nothing has happened that could end a link for good. */
bool faults_spare_links(void);
/* Whether a fault has put the two hosts on different sides, for long enough that the first may give
 * up the second. */
bool faults_excuse_blame(int host, int blamed_host);
/* Whether a lasting outage leaves no path, even through other hosts, that is open both ways. */
bool faults_separate(int host, int other_host);

#endif
