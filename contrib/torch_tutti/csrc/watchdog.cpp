#include "watchdog.hpp"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <unistd.h>
#include <utility>

namespace torch_tutti
{
namespace
{

// Under OnFailure::EXIT, a caller has this long to come for a failure.
constexpr std::chrono::seconds TIME_TO_HEAR(1);

// A lost rank fails many groups at once, and a program that handles it hears of only one.
std::atomic<std::chrono::steady_clock::time_point> last_report; // NOLINT(cert-err58-cpp)

} // namespace

void Watchdog::configure(OnFailure policy, std::string title)
{
    std::lock_guard guard(lock_);
    policy_ = policy;
    title_ = std::move(title);
}

std::string Watchdog::explain(tutti_status_t status, const std::string &message)
{
    std::lock_guard guard(lock_);
    std::string text = title_.empty() ? message : "In " + title_ + ": " + message;
    if (status == TUTTI_ERR_TIMEOUT)
        text += "\nIf such a wait is to be expected, raise the timeout of the group.";
    return text;
}

void Watchdog::add_team(tutti_team_t *team)
{
    std::lock_guard guard(lock_);
    teams_.push_back(team);
    has_two_teams_ = teams_.size() > 1;
}

void Watchdog::remove_team(tutti_team_t *team)
{
    std::lock_guard guard(lock_);
    std::erase(teams_, team);
    has_two_teams_ = teams_.size() > 1;
}

void Watchdog::spread_failure()
{
    if (!has_two_teams_)
        return;
    std::lock_guard guard(lock_);
    abort_other_teams();
}

void Watchdog::abort_other_teams()
{
    auto has_failed = [](const tutti_team_t *team) { return tutti_team_status(team) != TUTTI_OK; };
    auto failed = std::ranges::find_if(teams_, has_failed);
    if (failed == teams_.end())
        return;
    std::string reason = std::string("the process group has failed: ") + tutti_team_error(*failed);
    for (tutti_team_t *team : teams_)
        if (!has_failed(team))
            tutti_team_abort(team, reason.c_str());
}

void Watchdog::end_process(const std::string &message, const char *reason)
{
    std::fprintf(stderr,
                 "[torch_tutti] %s\n[torch_tutti] %s, so the process ends. "
                 "TORCH_TUTTI_ON_FAILURE=raise leaves that to the program.\n",
                 message.c_str(), reason);
    _exit(1);
}

void Watchdog::note_bad_data(const std::string &message)
{
    std::lock_guard guard(lock_);
    if (policy_ != OnFailure::RAISE && !is_reported_)
        end_process(message, "The GPU would go on with bad data");
    if (unheard_.empty())
        unheard_ = message;
    abort_other_teams();
    if (is_settled_)
        print_if_unheard();
}

void Watchdog::note_unheard(const std::string &message)
{
    std::lock_guard guard(lock_);
    abort_other_teams();
    if (!unheard_.empty() || is_settled_) // a receive may stay unmatched to the end
        return;
    unheard_ = message;
    if (policy_ == OnFailure::EXIT)
        std::thread([self = shared_from_this()] {
            std::this_thread::sleep_for(TIME_TO_HEAR);
            std::lock_guard guard(self->lock_);
            self->exit_if_unheard();
        }).detach();
}

void Watchdog::note_report()
{
    std::lock_guard guard(lock_);
    is_reported_ = true;
    last_report = std::chrono::steady_clock::now();
    abort_other_teams();
}

void Watchdog::exit_if_unheard()
{
    is_excused_ |= std::chrono::steady_clock::now() - last_report.load() < 2 * TIME_TO_HEAR;
    if (policy_ == OnFailure::EXIT && !is_reported_ && !is_excused_)
        end_process(unheard_, "No caller is waiting for this");
}

void Watchdog::print_if_unheard()
{
    if (!is_reported_ && !std::exchange(is_printed_, true))
        std::fprintf(stderr, "[torch_tutti] A call that nobody waited for has failed. %s\n",
                     unheard_.c_str());
}

void Watchdog::settle()
{
    std::lock_guard guard(lock_);
    if (std::exchange(is_settled_, true) || unheard_.empty())
        return;
    exit_if_unheard();
    print_if_unheard();
}

} // namespace torch_tutti
