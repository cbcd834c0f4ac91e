#include "watchdog.hpp"

#include <chrono>
#include <cstdio>
#include <thread>
#include <unistd.h>

namespace torch_tutti
{
namespace
{

// Under OnFailure::EXIT, a caller has this long to come for a failure.
constexpr std::chrono::seconds TIME_TO_HEAR(1);

// A lost rank fails many teams at once, and a program that handles it hears of only one.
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
}

void Watchdog::note_unheard(const std::string &message)
{
    std::lock_guard guard(lock_);
    if (!unheard_.empty() || is_settled_)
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
}

// The caller holds lock_.
void Watchdog::exit_if_unheard()
{
    is_reported_ |= std::chrono::steady_clock::now() - last_report.load() < 2 * TIME_TO_HEAR;
    if (policy_ == OnFailure::EXIT && !is_reported_)
        end_process(unheard_, "No caller is waiting for this");
}

void Watchdog::settle()
{
    std::lock_guard guard(lock_);
    if (std::exchange(is_settled_, true) || unheard_.empty())
        return;
    exit_if_unheard();
    if (!is_reported_)
        std::fprintf(stderr, "[torch_tutti] A call that nobody waited for has failed. %s\n",
                     unheard_.c_str());
}

} // namespace torch_tutti
