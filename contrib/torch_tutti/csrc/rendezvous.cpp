#include "rendezvous.hpp"

#include <cstring>

#include "python.hpp"
#include "threads.hpp"

namespace torch_tutti
{
namespace
{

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

// Tutti's allgather over a store. It goes through rank 0, so that the store gets O(n) requests. All
// but a few ranks give it the same bytes, so the answer to each is a few kilobytes in any job.
//
// A store outlives restarts, with the keys of ranks that were killed at any point, and torchrun's
// agents do not count restarts alike. So rank 0 alone numbers the attempts:
//
//   attempts         the number of the latest
//   A/open           the size, once rank 0 has begun attempt A. Until then, nobody leaves a trace
//   A/claims/RANK    counts the processes that came as this rank; all but the first go on to A + 1
//   A/ROUND/RANK     what that rank gives
//   A/ROUND/all      rank 0's answer. In round 0, an empty one says that A + 1 has replaced A
class StoreExchange
{
  public:
    std::string problem;

    StoreExchange(c10d::Store &store, int rank, int size, std::chrono::milliseconds timeout)
        : store_(store), rank_(rank), size_(size), timeout_(timeout)
    {
    }

    static int allgather(const void *mine, void *all, size_t bytes, void *arg)
    {
        auto *exchange = static_cast<StoreExchange *>(arg);
        const auto *first = static_cast<const uint8_t *>(mine);
        try {
            Runs runs = exchange->run({first, first + bytes});
            TORCH_CHECK(runs.expand(static_cast<uint8_t *>(all), bytes, exchange->size_),
                        "the ranks have different versions of Tutti");
            return 0;
        } catch (const c10::Error &error) {
            exchange->problem += error.what_without_backtrace();
        } catch (const std::exception &error) {
            exchange->problem += error.what();
        }
        return 1;
    }

  private:
    using Bytes = std::vector<uint8_t>;

    template <typename... Parts> static std::string key(const Parts &...parts)
    {
        auto text = [](const auto &part) {
            if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>)
                return "/" + std::to_string(part);
            else
                return std::string("/") + part;
        };
        return ("tutti" + ... + text(parts));
    }

    Bytes await(const std::string &name)
    {
        store_.wait({name}, timeout_);
        return store_.get(name);
    }

    void open_attempt()
    {
        attempt_ = store_.add(key("attempts"), 1);
        store_.set(key(attempt_ - 1, 0, "all"), Bytes{});
        store_.set(key(attempt_ - 1, "open"), Bytes{});
        store_.set(key(attempt_, "open"), std::to_string(size_));
    }

    void claim_attempt(int64_t earliest)
    {
        problem = "rank 0 did not join: ";
        for (attempt_ = earliest;; attempt_++) {
            Bytes size = await(key(attempt_, "open"));
            if (std::string(size.begin(), size.end()) != std::to_string(size_))
                problem = "rank 0 did not join, or has another world size: ";
            else if (store_.add(key(attempt_, "claims", rank_), 1) == 1)
                return;
        }
    }

    Runs collect(const Bytes &mine)
    {
        if (round_ == 0)
            open_attempt();
        Runs runs;
        runs.add(mine);
        for (int other = 1; other < size_; other++) {
            problem = "rank " + std::to_string(other) + " did not join: ";
            runs.add(await(key(attempt_, round_, other)));
        }
        store_.set(key(attempt_, round_, "all"), runs.coded);
        return runs;
    }

    Runs contribute(const Bytes &mine)
    {
        if (round_ == 0)
            claim_attempt(std::max<int64_t>(store_.add(key("attempts"), 0), 1));
        for (Runs runs;; claim_attempt(attempt_ + 1)) {
            store_.set(key(attempt_, round_, rank_), mine);
            problem = "rank 0 did not hear from all ranks: ";
            runs.coded = await(key(attempt_, round_, "all"));
            if (!runs.coded.empty() || round_ > 0)
                return runs;
        }
    }

    Runs run(const Bytes &mine)
    {
        Runs runs = rank_ == 0 ? collect(mine) : contribute(mine);
        problem.clear();
        round_++;
        return runs;
    }

    c10d::Store &store_;
    const int rank_, size_;
    const std::chrono::milliseconds timeout_;
    int64_t attempt_ = 0;
    int round_ = 0;
};

// TUTTI_ variables in the environment win over these settings.
std::string settings_for(std::chrono::milliseconds timeout)
{
    return "PROGRESS=thread\nTIMEOUT=" + setting_of(timeout);
}

Team with_stacks(Team world)
{
    check(python::show_stacks(world->handle));
    return world;
}

} // namespace

Team join_by_store(c10d::Store &store, int rank, int size, std::chrono::milliseconds timeout)
{
    StoreExchange exchange(store, rank, size, timeout);
    std::string settings = settings_for(timeout);
    tutti_team_t *world = nullptr;
    if (tutti_init(TUTTI_OPTIONS(.rank = rank, .size = size, .allgather = StoreExchange::allgather,
                                 .arg = &exchange, .settings = settings.c_str()),
                   &world) != TUTTI_OK)
        raise_error(tutti_last_error() + (exchange.problem.empty() ? "" : ": " + exchange.problem));
    return with_stacks(adopt(world));
}

Team join_by_itself(const std::optional<std::string> &text, std::chrono::milliseconds timeout,
                    std::optional<at::Device> device)
{
    std::optional<tutti_ticket_t> ticket;
    if (text) {
        TORCH_CHECK_VALUE(text->size() < sizeof(ticket->text), "this is too long for a ticket");
        text->copy(ticket.emplace().text, text->size());
    }
    // Otherwise one process could be admitted twice.
    static std::weak_ptr<int> earlier;
    TORCH_CHECK(earlier.expired(),
                "a join that was interrupted is still under way in this process");
    auto under_way = std::make_shared<int>();
    earlier = under_way;
    auto joined = threads::detach([=, under_way = std::move(under_way)] {
        WithContext context(device);
        std::string settings = settings_for(timeout);
        tutti_team_t *world = nullptr;
        check(tutti_init(
            TUTTI_OPTIONS(.settings = settings.c_str(), .ticket = ticket ? &*ticket : nullptr),
            &world));
        return adopt(world);
    });
    threads::await(joined, INFINITY);
    return with_stacks(joined.get());
}

} // namespace torch_tutti
