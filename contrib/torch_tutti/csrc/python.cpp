#include "python.hpp"

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace torch_tutti::python
{

std::exception_ptr check_signals()
{
    if (gettid() != getpid())
        return nullptr;
    pybind11::gil_scoped_acquire gil;
    return PyErr_CheckSignals() ? std::make_exception_ptr(pybind11::error_already_set()) : nullptr;
}

std::string stack()
{
    pybind11::gil_scoped_acquire gil;
    std::string text;
    auto frame = pybind11::reinterpret_borrow<pybind11::object>(
        reinterpret_cast<PyObject *>(PyEval_GetFrame()));
    for (; frame && !frame.is_none() && text.size() < 4096; frame = frame.attr("f_back")) {
        pybind11::object code = frame.attr("f_code");
        std::string file =
            pybind11::bytes(code.attr("co_filename").attr("encode")("utf-8", "replace"));
        if (text.empty() &&
            (file.ends_with("/distributed_c10d.py") || file.ends_with("/c10d_logger.py")))
            continue;
        text += file + ":" + std::string(pybind11::str(frame.attr("f_lineno"))) + ": " +
                code.attr("co_name").cast<std::string>() + "\n";
    }
    return text;
}

} // namespace torch_tutti::python
