// A group's options, which Python knows as torch_tutti.Options.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "arithmetic.hpp"
#include "watchdog.hpp"

namespace torch_tutti
{

struct Options : c10d::Backend::Options {
    Options();
    // An override from PyTorch 2.14 on.
    c10::intrusive_ptr<c10d::Backend::Options> clone() const; // NOLINT

    // The options of a group that is made from this one. These fill in what `given` leaves open.
    Options inherited(const c10::intrusive_ptr<c10d::Backend::Options> &given) const;
    // Throws ValueError if on_failure names no policy.
    OnFailure policy() const;
    // 0 if TUTTI_TIMEOUT is set, so that the job's timeout holds.
    std::chrono::milliseconds own_timeout() const;

    bool is_high_priority_stream = false;
    bool record_stacks;
    std::string on_failure;
    Arithmetic arithmetic;
    std::string asked_for = "tutti"; // or the backend that it stands in for
};

} // namespace torch_tutti
