#include "team.hpp"

#include <c10/util/Exception.h>
#include <cmath>
#include <cstring>
#include <mutex>
#include <thread>

namespace torch_tutti
{
namespace
{

constexpr std::chrono::milliseconds REPLAY_WATCH_PERIOD(10);
// A failure ends all of a team's calls, so their callbacks are due at once. This is only a bound.
constexpr std::chrono::seconds CALLBACK_TIME(1);
// A process that ends by an exception must not wait long for its peers.
constexpr double EXIT_FLUSH_SECONDS = 1;

std::mutex teams_lock;
std::vector<std::weak_ptr<OwnedTeam>> teams;
std::atomic<bool> is_exiting; // the library then fails all teams itself

} // namespace

OwnedTeam::OwnedTeam(tutti_team_t *made, const std::shared_ptr<Watchdog> &shared)
    : handle(made), watchdog(shared ? shared : std::make_shared<Watchdog>()),
      is_second_(shared != nullptr)
{
    watchdog->add_team(handle);
}

OwnedTeam::~OwnedTeam()
{
    settle(INFINITY); // tutti_team_destroy would wait as long
    watchdog->remove_team(handle);
    tutti_team_destroy(handle);
}

void OwnedTeam::settle(double seconds) const
{
    if (tutti_team_flush(handle, seconds) < 0) {
        watchdog->spread_failure();
        auto deadline = std::chrono::steady_clock::now() + CALLBACK_TIME;
        while (watchdog->open_calls > 0 && std::chrono::steady_clock::now() < deadline) {
            tutti_progress(handle);
            std::this_thread::yield();
        }
    }
    if (!is_second_) // the first team has the messages, which may go on in the background
        watchdog->settle();
}

void OwnedTeam::raise(tutti_status_t status) const
{
    std::string message = watchdog->explain(status, tutti_last_error());
    if (tutti_team_status(handle) != TUTTI_OK)
        watchdog->note_report();
    raise_error(message);
}

void OwnedTeam::abort(const char *reason) const
{
    watchdog->note_report();
    tutti_team_abort(handle, reason);
    watchdog->spread_failure();
}

void OwnedTeam::watch_replays()
{
    if (has_replays_.exchange(true))
        return;
    std::thread([known = weak_from_this()] {
        for (;; std::this_thread::sleep_for(REPLAY_WATCH_PERIOD)) {
            Team team = known.lock();
            tutti_status_t status = team ? tutti_team_status(team->handle) : TUTTI_OK;
            if (!team || is_exiting)
                return;
            if (status != TUTTI_OK)
                return team->watchdog->note_bad_data(
                    team->watchdog->explain(status, tutti_last_error()));
        }
    }).detach();
}

std::vector<int> OwnedTeam::job_ranks() const
{
    std::vector<int> ranks(tutti_size(handle));
    for (int rank = 0; rank < std::ssize(ranks); rank++)
        ranks[rank] = tutti_world_rank(handle, rank);
    return ranks;
}

std::vector<int> OwnedTeam::lost_ranks() const
{
    std::vector<int> ranks(tutti_size(handle));
    int count = tutti_team_lost(handle, ranks.data(), static_cast<int>(ranks.size()));
    check(count < 0 ? static_cast<tutti_status_t>(count) : TUTTI_OK);
    ranks.resize(count);
    return ranks;
}

Team adopt(tutti_team_t *made, const std::shared_ptr<Watchdog> &shared)
{
    auto team = std::make_shared<OwnedTeam>(made, shared);
    std::lock_guard guard(teams_lock);
    std::erase_if(teams, [](const auto &known) { return known.expired(); });
    teams.push_back(team);
    return team;
}

Team any_team()
{
    std::lock_guard guard(teams_lock);
    for (auto known = teams.rbegin(); known != teams.rend(); ++known)
        if (Team team = known->lock())
            return team;
    C10_THROW_ERROR(Error, "shared tensors need a process group of Tutti's; make that first");
}

void settle_teams()
{
    is_exiting = true;
    std::lock_guard guard(teams_lock);
    for (const auto &known : teams)
        if (Team team = known.lock())
            team->settle(EXIT_FLUSH_SECONDS);
}

void raise_error(const std::string &message)
{
    C10_THROW_ERROR(DistBackendError, message);
}

double seconds_of(std::chrono::milliseconds time)
{
    return time.count() > 0 ? std::chrono::duration<double>(time).count() : 0;
}

std::string setting_of(std::chrono::milliseconds time)
{
    return time.count() > 0 ? std::to_string(time.count()) + "ms" : "never";
}

bool is_in_environment(const char *name)
{
    const char *value = std::getenv(name);
    return value && value[std::strspn(value, " \t\r\n\"'")];
}

} // namespace torch_tutti
