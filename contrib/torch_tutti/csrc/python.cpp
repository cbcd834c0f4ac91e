#include "python.hpp"

#include <ATen/ThreadLocalPythonObjects.h>
#include <pybind11/pybind11.h>
#include <stacks.h>
#include <sys/syscall.h>
#include <torch/csrc/PyInterpreter.h>
#include <unistd.h>

namespace torch_tutti::python
{
namespace
{

// PyTorch hands these on to the threads that run a backward pass.
using ThreadObjects = at::impl::ThreadLocalPythonObjects;

const std::string &label_key()
{
    static const std::string key = "torch_tutti.label";
    return key;
}

} // namespace

std::exception_ptr check_signals()
{
    if (syscall(SYS_gettid) != getpid())
        return nullptr;
    pybind11::gil_scoped_acquire gil;
    return PyErr_CheckSignals() ? std::make_exception_ptr(pybind11::error_already_set()) : nullptr;
}

std::string stack()
{
    char text[4096]; // what a dump shows
    pybind11::gil_scoped_acquire gil;
    return {text, tutti_python_caller_stack(text, sizeof(text))};
}

tutti_status_t show_stacks(tutti_team_t *world)
{
    pybind11::gil_scoped_acquire gil;
    return tutti_python_show_stacks(world);
}

// Bytes never change, so they can be read without the GIL.
const char *label()
{
    if (!ThreadObjects::contains(label_key()))
        return nullptr;
    const char *text = PyBytes_AS_STRING(ThreadObjects::get(label_key())->ptr(getPyInterpreter()));
    return *text ? text : nullptr;
}

std::string swap_label(const std::string &text)
{
    std::string before = label() ? label() : "";
    ThreadObjects::set(label_key(), std::make_shared<c10::SafePyObject>(
                                        pybind11::bytes(text).release().ptr(), getPyInterpreter()));
    return before;
}

void note_renumbered(const std::string &handle, int64_t uuid)
{
    pybind11::gil_scoped_acquire gil;
    pybind11::module_::import("torch_tutti._groups").attr("renumber")(handle, uuid);
}

} // namespace torch_tutti::python
