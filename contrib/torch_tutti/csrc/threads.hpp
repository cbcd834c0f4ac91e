// Threads for work that must not hold up Tutti's progress thread, or a caller who presses Ctrl-C.
#pragma once

#include <cmath>
#include <functional>
#include <future>
#include <thread>

#include "python.hpp"

namespace torch_tutti::threads
{

// Tasks start in order. One may wait for a later one, as DDP's hooks do.
bool run_soon(std::function<void()> task);
// Waits a moment for those that have been given. For later ones, run_soon returns false.
void stop_tasks();

// Runs `work` in a thread of its own. The future is ready once all that `work` holds is released.
template <typename Work> auto detach(Work work)
{
    std::packaged_task task([held = std::make_unique<Work>(std::move(work))]() mutable {
        return (*std::exchange(held, nullptr))();
    });
    auto result = task.get_future();
    std::thread(std::move(task)).detach();
    return result;
}

// Answers signals while it waits. False if the time runs out.
template <typename Result> bool await(const std::future<Result> &result, double seconds)
{
    auto began = std::chrono::steady_clock::now();
    while (result.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        if (std::exception_ptr interruption = python::check_signals())
            std::rethrow_exception(interruption);
        if (std::chrono::steady_clock::now() - began > std::chrono::duration<double>(seconds))
            return false;
    }
    return true;
}

} // namespace torch_tutti::threads
