// What the backend needs of the interpreter. All of it is called without the GIL.
#pragma once

#include <exception>
#include <string>

namespace torch_tutti::python
{

// Runs the signal handlers, in the main thread. Returns what they raised, such as
// KeyboardInterrupt.
std::exception_ptr check_signals();

// As tutti_call_t.stack wants it, without PyTorch's own frames at the top.
std::string stack();

} // namespace torch_tutti::python
