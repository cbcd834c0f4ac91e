// How a process joins a job.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "streams.hpp"
#include "team.hpp"

namespace torch_tutti
{

Team join_by_store(c10d::Store &store, int rank, int size, std::chrono::milliseconds timeout);
// With a ticket, or else as the launcher and the TUTTI_ settings say.
Team join_by_itself(const std::optional<std::string> &ticket, std::chrono::milliseconds timeout,
                    std::optional<at::Device> device);

} // namespace torch_tutti
