#include "team.hpp"

#include <cmath>
#include <cstring>
#include <mutex>

#include "watchdog.hpp"

namespace torch_tutti
{
namespace
{

std::mutex teams_lock;
std::vector<std::weak_ptr<tutti_team_t>> teams;

Team adopt(tutti_team_t *made)
{
    Team team(made, tutti_team_destroy);
    std::lock_guard guard(teams_lock);
    std::erase_if(teams, [](const auto &known) { return known.expired(); });
    teams.push_back(team);
    return team;
}

// Ranks that follow each other and give the same bytes: their number, and then those bytes once.
class Runs
{
  public:
    std::vector<uint8_t> coded;

    void add(const std::vector<uint8_t> &part)
    {
        if (length_ == 0 || part != last_) {
            start_ = coded.size();
            coded.resize(start_ + sizeof(length_));
            coded.insert(coded.end(), part.begin(), part.end());
            last_ = part;
            length_ = 0;
        }
        length_++;
        std::memcpy(&coded[start_], &length_, sizeof(length_));
    }

    // False unless they are `count` parts of that size.
    bool expand(uint8_t *all, size_t bytes, size_t count) const
    {
        size_t step = sizeof(length_) + bytes;
        for (size_t at = 0; at < coded.size(); at += step) {
            uint32_t length = 0;
            if (at + step > coded.size())
                return false;
            std::memcpy(&length, &coded[at], sizeof(length));
            if (length > count)
                return false;
            for (count -= length; length > 0; length--, all += bytes)
                std::memcpy(all, &coded[at + sizeof(length)], bytes);
        }
        return count == 0;
    }

  private:
    std::vector<uint8_t> last_;
    size_t start_ = 0;
    uint32_t length_ = 0;
};

// Through rank 0, so that the store gets O(n) requests. All but a few ranks give Tutti's allgather
// the same bytes, so the answer to each is a few kilobytes in a job of any size.
struct StoreExchange {
    c10d::Store &store;
    int rank, size;
    std::string problem;

    // Keys stay in a store, so each rank counts its exchanges there, also from one init to the
    // next.
    void run(const uint8_t *mine, uint8_t *all, size_t bytes)
    {
        int64_t round = store.add("tutti/rounds/" + std::to_string(rank), 1);
        std::string prefix = "tutti/" + std::to_string(round) + "/";
        store.set(prefix + std::to_string(rank), std::vector<uint8_t>(mine, mine + bytes));
        Runs runs;
        if (rank == 0) {
            for (int other = 0; other < size; other++) {
                problem = "rank " + std::to_string(other) + " did not join: ";
                runs.add(store.get(prefix + std::to_string(other)));
            }
            store.set(prefix + "all", runs.coded);
        }
        problem = "rank 0 did not hear from all ranks, or did not join: ";
        runs.coded = store.get(prefix + "all");
        problem.clear();
        TORCH_CHECK(runs.expand(all, bytes, size), "the ranks have different versions of Tutti");
    }

    static int allgather(const void *mine, void *all, size_t bytes, void *arg)
    {
        auto *exchange = static_cast<StoreExchange *>(arg);
        try {
            exchange->run(static_cast<const uint8_t *>(mine), static_cast<uint8_t *>(all), bytes);
            return 0;
        } catch (const c10::Error &error) {
            exchange->problem += error.what_without_backtrace();
        } catch (const std::exception &error) {
            exchange->problem += error.what();
        }
        return 1;
    }
};

void on_event(const tutti_event_t *event, void *)
{
    if (event->status < 0 && !event->blocking)
        watchdog::note_failure(tutti_team_error(event->team), false);
}

} // namespace

void raise_error(const std::string &message)
{
    watchdog::note_report();
    C10_THROW_ERROR(DistBackendError, message);
}

std::string setting_of(double seconds)
{
    return std::to_string(std::llround(std::fmin(seconds * 1e3, 1e18))) + "ms";
}

Team join(c10d::Store &store, int rank, int size, double timeout)
{
    StoreExchange exchange{store, rank, size};
    std::string settings = "PROGRESS=thread\nTIMEOUT=" + setting_of(timeout);
    tutti_team_t *world = nullptr;
    if (tutti_init(TUTTI_OPTIONS(.rank = rank, .size = size, .allgather = StoreExchange::allgather,
                                 .arg = &exchange, .settings = settings.c_str()),
                   &world) != TUTTI_OK)
        raise_error(tutti_last_error() + (exchange.problem.empty() ? "" : ": " + exchange.problem));
    Team team = adopt(world);
    watchdog::rearm();
    check(tutti_observe(world, on_event, nullptr));
    return team;
}

Team create_team(const Team &parent, const std::vector<int> &ranks, const std::string &name,
                 double timeout)
{
    tutti_team_t *team = nullptr;
    check(tutti_team_create(parent.get(), ranks.data(), static_cast<int>(ranks.size()), &team,
                            TUTTI_CALL(.timeout = timeout, .label = name.c_str())));
    return adopt(team);
}

Team shrink_team(const Team &old, const std::vector<int> &excluded, double timeout)
{
    tutti_team_t *team = nullptr;
    check(tutti_team_shrink(old.get(), excluded.data(), static_cast<int>(excluded.size()), &team,
                            TUTTI_CALL(.timeout = timeout)));
    watchdog::rearm();
    return adopt(team);
}

Team any_team()
{
    std::lock_guard guard(teams_lock);
    for (auto known = teams.rbegin(); known != teams.rend(); ++known)
        if (Team team = known->lock())
            return team;
    C10_THROW_ERROR(Error, "shared tensors need a process group of Tutti's; make that first");
}

} // namespace torch_tutti
