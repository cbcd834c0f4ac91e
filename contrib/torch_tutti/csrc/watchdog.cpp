#include "watchdog.hpp"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <pthread.h>
#include <string>
#include <thread>
#include <unistd.h>

namespace torch_tutti::watchdog
{
namespace
{

using namespace std::chrono_literals;

struct State {
    std::mutex lock;
    std::condition_variable task_given, changed;
    std::deque<std::function<void()>> tasks;
    size_t threads = 0, idle = 0;
    bool stopped = false, exits = true, reported = false;
    std::string failure;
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

void exit_if_failed(const State &self)
{
    if (self.failure.empty() || self.reported || !self.exits)
        return;
    std::fprintf(stderr,
                 "[torch_tutti] %s\n[torch_tutti] No caller is waiting for this, so the process "
                 "ends. TORCH_TUTTI_ON_FAILURE=raise leaves that to the program.\n",
                 self.failure.c_str());
    _exit(1);
}

void serve(State &self)
{
    pthread_setname_np(pthread_self(), "tutti-torch");
    std::unique_lock guard(self.lock);
    for (;;) {
        self.task_given.wait(guard, [&] { return !self.tasks.empty(); });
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

void note_failure(const char *message, bool urgent)
{
    State &self = state();
    std::lock_guard guard(self.lock);
    bool first = self.failure.empty();
    if (first)
        self.failure = *message ? message : "a call failed";
    if (urgent)
        exit_if_failed(self);
    if (first && !self.reported && self.exits)
        std::thread([] {
            std::this_thread::sleep_for(1s);
            settle();
        }).detach();
}

void note_report()
{
    std::lock_guard guard(state().lock);
    state().reported = true;
}

void rearm()
{
    std::lock_guard guard(state().lock);
    state().reported = false;
    state().failure.clear();
}

void settle()
{
    std::lock_guard guard(state().lock);
    exit_if_failed(state());
}

void set_exits(bool exits)
{
    std::lock_guard guard(state().lock);
    state().exits = exits;
}

void run_soon(std::function<void()> task)
{
    State &self = state();
    std::lock_guard guard(self.lock);
    self.tasks.push_back(std::move(task));
    if (self.stopped) {
        // Even destroying it could need the interpreter.
        static auto *dropped = new std::deque<std::function<void()>>;
        dropped->push_back(std::move(self.tasks.back()));
        self.tasks.pop_back();
        return;
    }
    if (self.threads == 0) {
        self.threads = self.idle = 1;
        std::thread(serve, std::ref(self)).detach();
        std::thread(relieve, std::ref(self)).detach();
    }
    self.task_given.notify_one();
    if (self.tasks.size() > self.idle)
        self.changed.notify_all();
}

void stop_tasks()
{
    State &self = state();
    std::unique_lock guard(self.lock);
    self.changed.wait_for(guard, 5s,
                          [&] { return self.tasks.empty() && self.idle == self.threads; });
    self.stopped = true;
}

} // namespace torch_tutti::watchdog
