/* A step of srun without PMIx. Its ranks have nothing in common but the step's number and its list
 * of nodes, so those give a few ports and addresses at which rank 0 may be. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/launcher.h"
#include "utils/launchers.h"
#include "utils/text.h"

/* With the spare ones, the ports lie below those that the kernel hands out. */
enum { FIRST_PORT = 20000, PORT_COUNT = 12000, SPARE_PORTS = 3 };
enum { NAME_BYTES = 256, ADDRESSES_OF_NAME = 4, MAX_NODES = 1 << 16 };

/* ---- Lists of nodes, such as "rack[1-2]-node[07,09],other" ---- */

/* `ranges` follows a "[". Returns how many numbers it has, and appends the one at `index`. */
static long append_number(const char *ranges, long index, char *name)
{
    long count = 0;
    for (char *end; count < MAX_NODES; ranges = end + 1) {
        unsigned long first = strtoul(ranges, &end, 10);
        int width = (int)min_size((size_t)(end - ranges), NAME_BYTES);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        long length = (long)min_size(last - first, MAX_NODES) + 1;
        if (index >= count && index < count + length)
            text_append(name, NAME_BYTES, "%0*lu", width, first + (unsigned long)(index - count));
        count += length;
        if (*end != ',')
            break;
    }
    return count;
}

/* Writes the name at `index` of the pattern at *list, and moves past the pattern. Returns how many
 * names it has. Only the first name is in Slurm's own order. */
static long expand(const char **list, long index, char *name)
{
    long count = 1;
    const char *at = *list;
    for (*name = '\0'; *at && *at != ',';) {
        if (*at != '[') {
            text_append(name, NAME_BYTES, "%c", *at++);
            continue;
        }
        long numbers = append_number(at + 1, -1, name);
        append_number(at + 1, index / count % numbers, name);
        count = (long)min_size((size_t)(count * numbers), MAX_NODES);
        at += strcspn(at, "]");
        at += *at != '\0';
    }
    *list = at + (*at != '\0');
    return count;
}

/* Returns false if the list has no node at that index. */
static bool node_at(long index, char *name)
{
    for (const char *list = launchers_variable("SLURM_STEP_NODELIST"); *list;) {
        long count = expand(&list, index, name);
        if (index < count)
            return true;
        index -= count;
    }
    return false;
}

/* ---- Where rank 0 may be ---- */

void slurm_read(launcher_t *launcher)
{
    const char *job = launchers_variable("SLURM_JOB_ID");
    const char *step = launchers_variable("SLURM_STEP_ID");
    launcher->origin = "srun's variables";
    launcher->port =
        FIRST_PORT +
        (int)((hash_bytes(0, job, strlen(job)) + strtoull(step, NULL, 10)) % PORT_COUNT);
    launcher->spare_ports = SPARE_PORTS;
    text_format(launcher->tag, sizeof(launcher->tag), "%s.%s", job, step);
    _Static_assert(sizeof(launcher->host) >= NAME_BYTES, "a node's name fits");
    if (strcmp(launchers_variable("SLURM_STEP_NUM_NODES"), "1") == 0)
        text_format(launcher->host, sizeof(launcher->host), "127.0.0.1");
    else
        launcher->is_host_uncertain = node_at(0, launcher->host);
}

static bool add_host(buffer_t *addresses, const char *host)
{
    ip_t found[ADDRESSES_OF_NAME];
    int count = *host ? socket_resolve(host, 0, found, ADDRESSES_OF_NAME, &(unsigned){0}) : 0;
    if (count > 0)
        buffer_add(addresses, found, (size_t)count * sizeof(*found));
    return count > 0;
}

/* Only the controller knows the NodeAddr of every kind of node. */
static bool add_from_controller(buffer_t *addresses, const char *node)
{
    if (*node == '-' || node[strspn(node, TEXT_LETTERS_AND_DIGITS "._-")])
        return false;
    char command[2 * NAME_BYTES];
    text_format(command, sizeof(command), "scontrol show node %s 2>/dev/null </dev/null", node);
    FILE *output = popen(command, "re"); /* NOLINT(cert-env33-c): the name has been checked */
    if (!output)
        return false;
    char word[NAME_BYTES];
    char address[NAME_BYTES] = "";
    while (fscanf(output, "%255s", word) == 1)
        if (!*address && strncmp(word, "NodeAddr=", 9) == 0)
            text_format(address, sizeof(address), "%s", word + 9);
    /* A program that reaps all its children leaves no status to see. */
    return pclose(output) <= 0 && add_host(addresses, address);
}

/* Rank 0 is on the first node, unless the user has placed it. As a last resort it may be beside
 * srun, which a batch script runs on the first node. */
bool slurm_find_root(buffer_t *addresses)
{
    bool is_anywhere = strstr(launchers_variable("SLURM_DISTRIBUTION"), "arbitrary");
    bool has_all = true;
    char node[NAME_BYTES];
    for (long i = 0; i < (is_anywhere ? MAX_NODES : 1) && node_at(i, node); i++)
        has_all &= add_host(addresses, node) || add_from_controller(addresses, node);
    if (!has_all)
        add_host(addresses, launchers_variable("SLURM_LAUNCH_NODE_IPADDR"));
    return has_all || is_anywhere;
}
