#include "threads.hpp"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <pthread.h>

namespace torch_tutti::threads
{
namespace
{

using namespace std::chrono_literals;

struct State {
    std::mutex lock;
    std::condition_variable task_given, changed;
    std::deque<std::function<void()>> tasks;
    size_t threads = 0, idle = 0;
    bool stopped = false;
};

// It is never destroyed, since its threads outlive main. A forked child has none of them.
State &state()
{
    static State *current = [] {
        pthread_atfork(nullptr, nullptr, [] { current = new State; });
        return new State;
    }();
    return *current;
}

void serve(State &self)
{
    pthread_setname_np(pthread_self(), "tutti-torch");
    std::unique_lock guard(self.lock);
    for (;;) {
        auto has_task = [&] { return !self.tasks.empty(); };
        if (self.threads > 1 && !self.task_given.wait_for(guard, 1s, has_task) &&
            self.threads > 1) {
            self.threads--;
            self.idle--;
            return;
        }
        self.task_given.wait(guard, has_task);
        std::function<void()> task = std::move(self.tasks.front());
        self.tasks.pop_front();
        self.idle--;
        guard.unlock();
        task();
        task = nullptr;
        guard.lock();
        self.idle++;
        self.changed.notify_all();
    }
}

// A further thread starts only if the others are stuck, which keeps callbacks in order otherwise.
void relieve(State &self)
{
    std::unique_lock guard(self.lock);
    for (;;) {
        self.changed.wait(guard, [&] { return !self.tasks.empty(); });
        if (self.idle == 0 && self.changed.wait_for(guard, 2ms) == std::cv_status::timeout &&
            self.idle == 0 && !self.tasks.empty()) {
            self.threads++;
            self.idle++;
            std::thread(serve, std::ref(self)).detach();
        }
        if (self.idle > 0)
            self.changed.wait_for(guard, 2ms);
    }
}

} // namespace

bool run_soon(std::function<void()> task)
{
    State &self = state();
    std::lock_guard guard(self.lock);
    if (self.stopped)
        return false;
    self.tasks.push_back(std::move(task));
    if (self.threads == 0) {
        self.threads = self.idle = 1;
        std::thread(serve, std::ref(self)).detach();
        std::thread(relieve, std::ref(self)).detach();
    }
    self.task_given.notify_one();
    if (self.tasks.size() > self.idle)
        self.changed.notify_all();
    return true;
}

void stop_tasks()
{
    State &self = state();
    std::unique_lock guard(self.lock);
    self.changed.wait_for(guard, 5s,
                          [&] { return self.tasks.empty() && self.idle == self.threads; });
    self.stopped = true;
}

} // namespace torch_tutti::threads
