// What becomes of a group's failure. The failure waits for a caller, unless the program would go on
// with bad data, or has asked to be ended: then the process ends, so that it can be restarted.
//
// A group with CUDA collectives has two teams, and Tutti fails each team on its own. The program
// knows only the group, so the watchdog aborts the other team when one has failed.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <tutti.h>
#include <vector>

namespace torch_tutti
{

enum class OnFailure { AUTO, EXIT, RAISE };

// One for each group. It lasts as long as the group's calls, which may be longer than its teams.
class Watchdog : public std::enable_shared_from_this<Watchdog>
{
  public:
    // `title` is the group as its user knows it.
    void configure(OnFailure policy, std::string title);
    // Tutti's message in PyTorch's terms.
    std::string explain(tutti_status_t status, const std::string &message);

    void add_team(tutti_team_t *team);
    // Before the team is destroyed.
    void remove_team(tutti_team_t *team);
    // If one of the teams has failed, aborts the other on all ranks, with the same message.
    void spread_failure();

    // The number of calls whose on_done has yet to run.
    std::atomic<int> open_calls = 0;

    // These three also spread the failure.
    // A call has failed, and the work that follows it on a stream goes on with what its buffers
    // hold.
    void note_bad_data(const std::string &message);
    // A call has failed, and nobody is waiting for it yet.
    void note_unheard(const std::string &message);
    // The program knows that this group has failed. Other groups' failures are still news to it.
    void note_report();

    // The program is done with the group, so a failure that nobody has heard of is printed now.
    void settle();

  private:
    [[noreturn]] static void end_process(const std::string &message, const char *reason);
    // The callers of these three hold lock_.
    void abort_other_teams();
    void exit_if_unheard();
    void print_if_unheard();

    std::mutex lock_;
    OnFailure policy_ = OnFailure::AUTO;
    std::vector<tutti_team_t *> teams_;
    std::atomic<bool> has_two_teams_ = false;
    std::string title_, unheard_;
    bool is_reported_ = false, is_printed_ = false, is_settled_ = false;
    bool is_excused_ = false; // from ending the process
};

} // namespace torch_tutti
