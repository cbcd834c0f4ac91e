// Owns Tutti's teams, and turns its errors into PyTorch's.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <tutti.h>
#include <vector>

#include "watchdog.hpp"

namespace torch_tutti
{

class OwnedTeam : public std::enable_shared_from_this<OwnedTeam>
{
  public:
    // A group's second team is given the watchdog of the first.
    OwnedTeam(tutti_team_t *made, const std::shared_ptr<Watchdog> &shared);
    OwnedTeam(const OwnedTeam &) = delete;
    ~OwnedTeam();

    // Throws DistBackendError, with the group's name, if the status is an error.
    void check(tutti_status_t status) const
    {
        if (status < 0)
            raise(status);
    }
    // Fails the group on the program's own wish.
    void abort(const char *reason) const;
    // The program is done with the team, so the watchdog must hear of the calls that have failed.
    // The ranks may still be comparing CUDA calls that are done, and get `seconds` for that.
    void settle(double seconds) const;
    // A CUDA graph has calls of this team. Their replays report to nobody, so a thread looks.
    void watch_replays();
    std::vector<int> job_ranks() const;
    std::vector<int> lost_ranks() const;

    tutti_team_t *const handle;
    const std::shared_ptr<Watchdog> watchdog;

  private:
    [[noreturn]] void raise(tutti_status_t status) const;

    const bool is_second_;
    std::atomic<bool> has_replays_ = false;
};

// A group may drop its team while another thread is in a call: the last owner destroys the team.
using Team = std::shared_ptr<OwnedTeam>;

Team adopt(tutti_team_t *made, const std::shared_ptr<Watchdog> &shared = nullptr);
// The newest team that still exists. Throws if there is none.
Team any_team();
// Settles all teams, before the interpreter ends.
void settle_teams();

// These throw DistBackendError.
[[noreturn]] void raise_error(const std::string &message);

inline void check(tutti_status_t status)
{
    if (status < 0)
        raise_error(tutti_last_error());
}

// As tutti_call_t takes it: 0 stands for PyTorch's "unset".
double seconds_of(std::chrono::milliseconds time);
// As Tutti's settings take it. A fraction would get the decimal mark of the program's locale.
std::string setting_of(std::chrono::milliseconds time);
// Whether the environment has that setting, which then wins over the backend's own choice.
bool is_in_environment(const char *name);

} // namespace torch_tutti
