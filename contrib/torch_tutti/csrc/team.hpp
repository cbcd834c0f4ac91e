// Owns Tutti's teams, and turns its errors into PyTorch's.
#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <tutti.h>
#include <vector>

namespace torch_tutti
{

// Closing it while another thread is in a call is safe: the last owner destroys it.
using Team = std::shared_ptr<tutti_team_t>;

// Throws DistBackendError.
[[noreturn]] void raise_error(const std::string &message);

inline void check(tutti_status_t status)
{
    if (status < 0)
        raise_error(tutti_last_error());
}

// A time as Tutti's settings take it. A fraction would get the decimal mark of the program's
// locale.
std::string setting_of(double seconds);

Team join(c10d::Store &store, int rank, int size, double timeout);
Team create_team(const Team &parent, const std::vector<int> &ranks, const std::string &name,
                 double timeout);
Team shrink_team(const Team &old, const std::vector<int> &excluded, double timeout);

// The newest that is still there.
Team any_team();

} // namespace torch_tutti
