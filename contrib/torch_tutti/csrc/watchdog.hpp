// What becomes of a team's failure. It waits for a caller, unless the program would go on with bad
// data, or has asked to be ended: then the process ends, so that it can be restarted.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <tutti.h>

namespace torch_tutti
{

enum class OnFailure { AUTO, EXIT, RAISE };

// One for each team. It lasts as long as the team's calls, which may be longer than the team.
class Watchdog : public std::enable_shared_from_this<Watchdog>
{
  public:
    // `title` is the group as its user knows it.
    void configure(OnFailure policy, std::string title);
    // Tutti's message in PyTorch's terms.
    std::string explain(tutti_status_t status, const std::string &message);

    // A call has failed, and the work that follows it on a stream goes on with what its buffers
    // hold.
    void note_bad_data(const std::string &message);
    // A call has failed, and nobody is waiting for it yet.
    void note_unheard(const std::string &message);
    // The program knows that this team has failed. Other teams' failures are still news to it.
    void note_report();
    // The program is done with the team, so that time is up for a failure that nobody has heard.
    void settle();

  private:
    [[noreturn]] static void end_process(const std::string &message, const char *reason);
    void exit_if_unheard();

    std::mutex lock_;
    OnFailure policy_ = OnFailure::AUTO;
    std::string title_, unheard_;
    bool is_reported_ = false, is_settled_ = false;
};

} // namespace torch_tutti
