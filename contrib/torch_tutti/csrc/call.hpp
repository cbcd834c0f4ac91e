// A PyTorch call while it is being posted. It hides whether that blocks, runs in the background or
// goes on a stream, and gives Tutti contiguous buffers.
#pragma once

#include <c10/core/StreamGuard.h>

#include "work.hpp"

namespace torch_tutti
{

// A tensor as Tutti sees it.
struct Data {
    void *base;
    size_t count;
    tutti_type_t type;
};

// Tensors of other types can still be moved, as bytes.
std::optional<tutti_type_t> type_of(at::ScalarType type);

inline const at::Tensor &only(const Tensors &tensors)
{
    TORCH_CHECK_VALUE(tensors.size() == 1, "expected one tensor, and got ", tensors.size());
    return tensors[0];
}

using How = const tutti_call_t *;

class Call
{
  public:
    // With a stream it is enqueued there. Else it blocks, unless it is `async`.
    Call(std::optional<c10::Stream> stream, bool async);
    Call(const Call &) = delete;
    ~Call();

    Data in(const at::Tensor &tensor);
    Data out(const at::Tensor &tensor);
    Data in_out(const at::Tensor &tensor);
    // Several tensors as one buffer.
    Data in(at::TensorList tensors);
    Data out(at::TensorList tensors);

    // `start` makes one call of Tutti's with the team and the `how` that it is given.
    template <typename Start> void post(const Start &start)
    {
        tutti_request_t *request = nullptr;
        tutti_call_t how = prepare(&request);
        tutti_status_t status = start(team_->handle, &how);
        // A thread's compression, like a team's, leaves alone the calls that cannot have it. Only
        // the library knows which those are, since the team's order may come from a setting.
        if (status == TUTTI_ERR_UNSUPPORTED && how.compression > TUTTI_COMPRESS_NONE) {
            how.compression = TUTTI_COMPRESS_NONE;
            status = start(team_->handle, &how);
        }
        conclude(status, how, request);
    }

    // Runs once the results are there, or on a stream once they are ordered.
    void after(std::function<void()> epilogue);
    void add_span(std::unique_ptr<Span> span);
    void add_results(at::TensorList results);
    void add_receiver(int rank);
    int *source();

    // Null unless it is `async`.
    WorkPtr finish(int rank, c10d::OpType type, uint64_t sequence);

    const std::optional<c10::Stream> stream;
    // These hold for the next `post`.
    double timeout = 0, scale = 0;
    const void *device_scale = nullptr; // in place of `scale`
    Arithmetic arithmetic;
    std::string stack;
    const char *label = nullptr;
    bool is_message = false, is_captured = false;
    bool deferred = false; // `finish` starts it, in one batch with the others

    void use(Team team)
    {
        team_ = std::move(team);
    }

  private:
    static void on_wait(void *arg);
    Flight &flight();
    Data keep(const at::Tensor &tensor);
    tutti_call_t prepare(tutti_request_t **request);
    void conclude(tutti_status_t status, const tutti_call_t &how, tutti_request_t *request);

    Team team_;
    const bool async_;
    std::shared_ptr<Flight> flight_;
    std::vector<tutti_request_t *> batch_;
    std::vector<std::function<void()>> epilogues_;
    Tensors kept_, results_;
    std::unique_ptr<Span> span_;
    std::exception_ptr interruption_;
};

} // namespace torch_tutti
