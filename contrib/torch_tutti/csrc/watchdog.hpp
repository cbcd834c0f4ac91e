// Ends the process after a failure that no caller gets to hear of, so that it can be restarted. It
// also lends threads to work that must not hold up Tutti's progress thread.
#pragma once

#include <functional>

namespace torch_tutti::watchdog
{

// Unless it is `urgent`, a caller has a second to come for it. This may be called under Tutti's
// lock.
void note_failure(const char *message, bool urgent);
// The program knows, and from now on failures are its own business, until `rearm`.
void note_report();
void rearm();
// Cuts that second short.
void settle();

// Whether to end the process at all.
void set_exits(bool exits);

// Tasks start in order. One may wait for a later one, as DDP's hooks do.
void run_soon(std::function<void()> task);
// Waits a moment for those that have been given, and drops all later ones.
void stop_tasks();

} // namespace torch_tutti::watchdog
