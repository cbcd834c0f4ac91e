// How reductions are computed: their order and their compression. A group has one choice, and so
// has a thread within torch_tutti.reductions.
#pragma once

#include <optional>
#include <pybind11/pytypes.h>
#include <tutti.h>

#include "team.hpp"

namespace torch_tutti
{

enum class Order : uint8_t { UNSET, ANY, SERIAL, TREE };

struct Arithmetic {
    Order order = Order::UNSET;
    tutti_compression_t compression = TUTTI_COMPRESS_DEFAULT;

    bool operator==(const Arithmetic &) const = default;
    // With what it leaves unset taken from `outer`.
    Arithmetic within(const Arithmetic &outer) const;
    void apply_to(const OwnedTeam &team) const;
    void apply_to(tutti_call_t &how) const;

    // These need the GIL. None stands for unset, and a bad value throws ValueError.
    static Arithmetic read(const pybind11::object &reproducible,
                           const pybind11::object &compression);
    pybind11::object reproducible_in_python() const;
    pybind11::object compression_in_python() const;
};

// The calling thread's choice, which PyTorch hands on to the threads that run a backward pass.
// Neither function needs the GIL.
Arithmetic thread_arithmetic();
// Sets the thread's choice, and returns the previous one.
Arithmetic swap_thread_arithmetic(Arithmetic arithmetic);

class WithArithmetic
{
  public:
    explicit WithArithmetic(Arithmetic arithmetic) : outer_(swap_thread_arithmetic(arithmetic))
    {
    }
    WithArithmetic(const WithArithmetic &) = delete;
    ~WithArithmetic()
    {
        swap_thread_arithmetic(outer_);
    }

  private:
    const Arithmetic outer_;
};

} // namespace torch_tutti
