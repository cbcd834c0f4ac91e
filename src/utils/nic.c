#include "utils/nic.h"

#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "utils/text.h"

enum { PATH_BYTES = 256, MAX_STACKED = 8 };

attribute_t nic_attribute(const char *format, ...)
{
    char path[PATH_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof(path), format, arguments);
    va_end(arguments);
    attribute_t attribute = {""};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return attribute;
    if (read(fd, attribute.text, sizeof(attribute.text) - 1) > 0)
        attribute.text[strcspn(attribute.text, "\n")] = '\0';
    close(fd);
    return attribute;
}

static bool has_device(const char *interface)
{
    char path[PATH_BYTES];
    text_format(path, sizeof(path), "/sys/class/net/%s/device", interface);
    return access(path, F_OK) == 0;
}

/* Replaces the name by that of its only lower interface, or of the first that is hardware. */
static bool step_down(char name[IF_NAMESIZE])
{
    char pattern[PATH_BYTES];
    text_format(pattern, sizeof(pattern), "/sys/class/net/%s/lower_*", name);
    glob_t lowers = {0};
    bool found = false;
    bool has_any = glob(pattern, 0, NULL, &lowers) == 0;
    for (size_t i = 0; has_any && i < lowers.gl_pathc && !found; i++) {
        const char *lower = strrchr(lowers.gl_pathv[i], '/') + strlen("/lower_");
        found = lowers.gl_pathc == 1 || has_device(lower);
        if (found)
            text_format(name, IF_NAMESIZE, "%s", lower);
    }
    globfree(&lowers);
    return found;
}

void nic_base(const char *interface, char base[IF_NAMESIZE])
{
    text_format(base, IF_NAMESIZE, "%s", interface);
    for (int depth = 0; depth < MAX_STACKED && step_down(base);)
        depth++;
}

bool nic_is_physical(const char *interface)
{
    char base[IF_NAMESIZE];
    nic_base(interface, base);
    return has_device(base);
}

static long own_speed(const char *interface)
{
    long speed = strtol(nic_attribute("/sys/class/net/%s/speed", interface).text, NULL, 10);
    return speed > 0 && speed < INT32_MAX ? speed : 0;
}

long nic_speed(const char *interface)
{
    long speed = own_speed(interface);
    if (speed)
        return speed;
    char base[IF_NAMESIZE];
    nic_base(interface, base);
    return own_speed(base);
}

/* The list is like "0-7,16". */
static bool lists_one_of(const char *list, const cpu_set_t *cores)
{
    for (char *end;; list = end + 1) {
        long first = strtol(list, &end, 10);
        long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long core = first; core >= 0 && core <= last && core < CPU_SETSIZE; core++)
            if (CPU_ISSET((size_t)core, cores))
                return true;
        if (*end != ',')
            return false;
    }
}

bool nic_is_near(const char *kind, const char *name, const cpu_set_t *cores)
{
    attribute_t list = nic_attribute("/sys/class/%s/%s/device/local_cpulist", kind, name);
    if (!*list.text) {
        attribute_t node = nic_attribute("/sys/class/%s/%s/device/numa_node", kind, name);
        list = nic_attribute("/sys/devices/system/node/node%.16s/cpulist", node.text);
    }
    return !*list.text || lists_one_of(list.text, cores);
}
