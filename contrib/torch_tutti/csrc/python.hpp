// What the backend needs of the interpreter. All but swap_label are called without the GIL.
#pragma once

#include <exception>
#include <string>
#include <tutti.h>

namespace torch_tutti::python
{

// Runs the signal handlers, in the main thread. Returns what they raised, such as
// KeyboardInterrupt.
std::exception_ptr check_signals();

// As tutti_call_t.stack wants it, from the user's own line on.
std::string stack();
// Lets the job's stall reports and dumps show what this process is doing.
tutti_status_t show_stacks(tutti_team_t *world);

// The text of the innermost torch_tutti.label, or null. It is valid until the thread leaves the
// block.
const char *label();
// Sets the thread's label, and returns the previous one. An empty text stands for none.
std::string swap_label(const std::string &text);

// Tells PyTorch's own tables that the group with this handle has other ranks now.
void note_renumbered(const std::string &handle, int64_t uuid);

} // namespace torch_tutti::python
