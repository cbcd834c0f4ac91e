// A PyTorch call after it has been posted: what must last until it ends, and the handle to wait on.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "arithmetic.hpp"
#include "team.hpp"

namespace torch_tutti
{

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// A call's event in the profilers. Any thread may end it.
class Span
{
  public:
    // Null if nothing is listening. Its name is "backend:title".
    static std::unique_ptr<Span> begin(const std::string &backend, const char *title,
                                       at::TensorList inputs);
    explicit Span(at::StepCallbacks &&callbacks) : record_(std::move(callbacks))
    {
    }
    ~Span();

  private:
    at::RecordFunction record_;
    at::ThreadLocalState thread_state_;
};

// One or more of Tutti's calls in progress. When the last has ended, it lands: in a thread that
// waits for it, or else in one from threads.hpp. Tutti's own thread never touches a tensor, since
// freeing one can need the GIL.
class Flight : public std::enable_shared_from_this<Flight>
{
  public:
    explicit Flight(bool on_gpu) : on_gpu_(on_gpu)
    {
    }
    ~Flight();

    // Makes `how` report here. The caller follows it with `accept`, and `retract` if it never
    // starts.
    void attach(tutti_call_t &how, std::shared_ptr<Watchdog> watchdog, bool is_collective);
    void accept(tutti_request_t *request);
    void retract();
    // To be called once all its calls are posted. The flight then owns itself until it lands.
    void take_off();

    // False if the time runs out. Python's signal handlers run meanwhile. `reports` says that the
    // caller will pass a failure on to the program.
    bool wait(std::chrono::milliseconds timeout, bool reports);
    // Whether Tutti is done with it. This advances it, but does not count as a wait.
    bool test();
    bool has_landed();
    // From now on, other work on the GPU counts on its results.
    void note_consumer();
    bool has_host_collective() const
    {
        return has_collective_ && !on_gpu_;
    }
    std::exception_ptr error();
    c10::intrusive_ptr<c10::ivalue::Future> future(const Tensors &results);
    void release_tensors();

    // These are filled in before take_off.
    Tensors kept;
    std::vector<std::function<void()>> epilogues;
    std::vector<std::unique_ptr<Span>> spans;
    std::vector<int> receivers; // of its sends
    int source = -1;

  private:
    static void on_done(tutti_status_t status, void *arg);
    void count_down();
    void hand_over();
    void land();
    std::exception_ptr failure() const;

    const bool on_gpu_;
    bool has_collective_ = false, has_consumer_ = false;
    std::shared_ptr<Watchdog> watchdog_;
    std::vector<tutti_request_t *> requests_;
    std::mutex lock_;
    std::condition_variable changed_;
    std::shared_ptr<Flight> self_; // until someone takes on the landing
    int pending_ = 1, waiters_ = 0, reporters_ = 0;
    bool landed_ = false;
    std::string failure_;
    std::exception_ptr error_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    Tensors results_; // for the future
    // The choice of the thread that asked for the future. The future's callbacks may post
    // reductions, which must be alike on all ranks, whichever thread runs them on each.
    Arithmetic arithmetic_;
};

using Flights = std::vector<std::weak_ptr<Flight>>;

// Waits until the collectives on the CPU among these have landed, with success or not.
void wait_for_collectives(const Flights &flights);

class Work : public c10d::Work
{
  public:
    // `stream` has the call's work, if it is on a GPU.
    Work(int rank, c10d::OpType type, uint64_t sequence, std::shared_ptr<Flight> flight,
         Tensors results, const Team &team, std::optional<c10::Stream> stream);

    bool isCompleted() override;
    bool isSuccess() const override;
    std::exception_ptr exception() const override;
    int sourceRank() const override;
    Tensors result() override;
    void synchronize() override;
    void blockCurrentStream() override;
    bool wait(std::chrono::milliseconds timeout) override;
    void abort() override;
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
    uint64_t getSequencenumber() const override;

    const std::shared_ptr<Flight> &flight() const
    {
        return flight_;
    }

  private:
    bool wait_for_flight(std::chrono::milliseconds timeout);

    uint64_t sequence_;
    std::shared_ptr<Flight> flight_;
    Tensors results_;
    std::weak_ptr<OwnedTeam> team_;
    std::optional<c10::Stream> stream_;
    std::optional<c10::Event> end_;
};

} // namespace torch_tutti
