#include "arithmetic.hpp"

#include <ATen/ThreadLocalPythonObjects.h>
#include <compressions.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/PyInterpreter.h>

namespace torch_tutti
{
namespace
{

bool is_text(const pybind11::object &value, const char *text)
{
    return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0;
}

Order read_order(const pybind11::object &value)
{
    if (value.is_none())
        return Order::UNSET;
    if (PyBool_Check(value.ptr()))
        return value.ptr() == Py_True ? Order::SERIAL : Order::ANY;
    TORCH_CHECK_VALUE(is_text(value, "tree"), "reproducible is ",
                      std::string(pybind11::repr(value)), "; expected True, False or 'tree'");
    return Order::TREE;
}

tutti_compression_t read_compression(const pybind11::object &value)
{
    tutti_compression_t compression = compression_named(value.ptr());
    TORCH_CHECK_VALUE(compression || value.is_none(), "compression is ",
                      std::string(pybind11::repr(value)), "; expected " COMPRESSION_CHOICES);
    return compression;
}

// PyTorch hands on only Python objects. This holds none, so any thread can drop it without the GIL.
struct HeldArithmetic : c10::SafePyObject {
    explicit HeldArithmetic(Arithmetic held)
        : SafePyObject(nullptr, getPyInterpreter()), value(held)
    {
    }
    const Arithmetic value;
};

// It is never destroyed, since calls can land while the process exits.
const std::string &arithmetic_key()
{
    static const auto *key = new std::string("torch_tutti.reductions");
    return *key;
}

} // namespace

Arithmetic Arithmetic::within(const Arithmetic &outer) const
{
    return {order == Order::UNSET ? outer.order : order,
            compression ? compression : outer.compression};
}

void Arithmetic::apply_to(const OwnedTeam &team) const
{
    static constexpr std::array ORDER_SETTINGS = {"", "n", "y", "tree"};
    if (order != Order::UNSET)
        team.check(tutti_team_set(team.handle, "REPRODUCIBLE",
                                  ORDER_SETTINGS[static_cast<size_t>(order)]));
    if (compression)
        team.check(tutti_team_set(team.handle, "COMPRESSION", compression_name(compression)));
}

void Arithmetic::apply_to(tutti_call_t &how) const
{
    if (order == Order::SERIAL)
        how.flags |= TUTTI_REPRODUCIBLE;
    if (order == Order::TREE)
        how.flags |= TUTTI_REPRODUCIBLE_TREE;
    how.compression = compression;
}

Arithmetic Arithmetic::read(const pybind11::object &reproducible,
                            const pybind11::object &compression)
{
    Arithmetic given = {read_order(reproducible), read_compression(compression)};
    TORCH_CHECK_VALUE(given.order <= Order::ANY || given.compression <= TUTTI_COMPRESS_NONE,
                      "compression=", std::string(pybind11::repr(compression)),
                      " cannot give the bits of reproducible=",
                      std::string(pybind11::repr(reproducible)), "; choose one of them");
    return given;
}

pybind11::object Arithmetic::reproducible_in_python() const
{
    if (order == Order::UNSET)
        return pybind11::none();
    if (order == Order::TREE)
        return pybind11::str("tree");
    return pybind11::bool_(order == Order::SERIAL);
}

pybind11::object Arithmetic::compression_in_python() const
{
    if (!compression)
        return pybind11::none();
    return pybind11::str(compression_name(compression));
}

Arithmetic thread_arithmetic()
{
    using Objects = at::impl::ThreadLocalPythonObjects;
    if (!Objects::contains(arithmetic_key()))
        return {};
    return static_cast<const HeldArithmetic &>(*Objects::get(arithmetic_key())).value;
}

Arithmetic swap_thread_arithmetic(Arithmetic arithmetic)
{
    Arithmetic before = thread_arithmetic();
    if (arithmetic != before)
        at::impl::ThreadLocalPythonObjects::set(arithmetic_key(),
                                                std::make_shared<HeldArithmetic>(arithmetic));
    return before;
}

} // namespace torch_tutti
