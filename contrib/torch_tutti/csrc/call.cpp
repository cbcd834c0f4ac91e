#include "call.hpp"

#include "python.hpp"

namespace torch_tutti
{

std::optional<tutti_type_t> type_of(at::ScalarType type)
{
    static constexpr std::pair<at::ScalarType, tutti_type_t> types[] = {
        {at::kFloat, TUTTI_FLOAT32},
        {at::kBFloat16, TUTTI_BFLOAT16},
        {at::kHalf, TUTTI_FLOAT16},
        {at::kDouble, TUTTI_FLOAT64},
        {at::kLong, TUTTI_INT64},
        {at::kInt, TUTTI_INT32},
        {at::kShort, TUTTI_INT16},
        {at::kChar, TUTTI_INT8},
        {at::kUInt64, TUTTI_UINT64},
        {at::kUInt32, TUTTI_UINT32},
        {at::kUInt16, TUTTI_UINT16},
        {at::kByte, TUTTI_UINT8},
        {at::kBool, TUTTI_BOOL},
        {at::kFloat8_e4m3fn, TUTTI_FLOAT8_E4M3},
        {at::kFloat8_e5m2, TUTTI_FLOAT8_E5M2},
        {at::kComplexFloat, TUTTI_COMPLEX64},
        {at::kComplexDouble, TUTTI_COMPLEX128}};
    for (const auto &[theirs, ours] : types)
        if (type == theirs)
            return ours;
    return std::nullopt;
}

namespace
{

Data data_of(const at::Tensor &tensor)
{
    std::optional<tutti_type_t> type = type_of(tensor.scalar_type());
    return {tensor.data_ptr(), type ? tensor.numel() : tensor.nbytes(), type.value_or(TUTTI_UINT8)};
}

bool is_plain(const at::Tensor &tensor)
{
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "only all_reduce takes sparse tensors");
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor blank_like(const at::Tensor &tensor)
{
    return at::empty(tensor.sizes(), tensor.options());
}

at::Tensor blank_for(at::TensorList tensors)
{
    int64_t count = 0;
    for (const at::Tensor &tensor : tensors) {
        TORCH_CHECK_VALUE(tensor.dtype() == tensors[0].dtype() &&
                              tensor.device() == tensors[0].device(),
                          "the tensors of a list must have one dtype and one device");
        count += tensor.numel();
    }
    return at::empty({count}, tensors[0].options());
}

template <typename Visit>
void for_each_part(const at::Tensor &flat, at::TensorList tensors, Visit visit)
{
    int64_t offset = 0;
    for (const at::Tensor &tensor : tensors) {
        visit(tensor, flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
        offset += tensor.numel();
    }
}

// For a synchronous call on a stream. The watchdog lasts until the team has ended all its calls.
void on_unheld_done(tutti_status_t status, void *arg)
{
    auto *watchdog = static_cast<Watchdog *>(arg);
    if (status < 0)
        watchdog->note_bad_data(watchdog->explain(status, tutti_last_error()));
    watchdog->open_calls--;
}

} // namespace

Call::Call(std::optional<c10::Stream> stream, bool async) : stream(stream), async_(async)
{
}

// After an exception, what has been posted still needs its tensors.
Call::~Call()
{
    if (!flight_)
        return;
    for (size_t i = 0; i < batch_.size(); i++)
        flight_->retract();
    flight_->kept = std::move(kept_);
    flight_->take_off();
}

Flight &Call::flight()
{
    if (!flight_)
        flight_ = std::make_shared<Flight>(stream.has_value());
    return *flight_;
}

Data Call::keep(const at::Tensor &tensor)
{
    TORCH_CHECK_VALUE(stream ? tensor.device() == stream->device() : tensor.is_cpu(),
                      "the tensors of a call must be on one device, but one is on ",
                      tensor.device());
    kept_.push_back(tensor);
    return data_of(tensor);
}

Data Call::in(const at::Tensor &tensor)
{
    if (is_plain(tensor))
        return keep(tensor);
    kept_.push_back(tensor);
    return keep(blank_like(tensor).copy_(tensor));
}

Data Call::out(const at::Tensor &tensor)
{
    if (is_plain(tensor))
        return keep(tensor);
    at::Tensor plain = blank_like(tensor);
    after([tensor, plain] { tensor.copy_(plain); });
    kept_.push_back(tensor);
    return keep(plain);
}

Data Call::in_out(const at::Tensor &tensor)
{
    if (is_plain(tensor))
        return keep(tensor);
    Data data = in(tensor);
    after([tensor, plain = kept_.back()] { tensor.copy_(plain); });
    return data;
}

Data Call::in(at::TensorList tensors)
{
    at::Tensor flat = blank_for(tensors);
    for_each_part(flat, tensors, [](const auto &tensor, const auto &part) { part.copy_(tensor); });
    kept_.insert(kept_.end(), tensors.begin(), tensors.end());
    return keep(flat);
}

Data Call::out(at::TensorList tensors)
{
    at::Tensor flat = blank_for(tensors);
    after([flat, tensors = tensors.vec()] {
        for_each_part(flat, tensors,
                      [](const auto &tensor, const auto &part) { tensor.copy_(part); });
    });
    kept_.insert(kept_.end(), tensors.begin(), tensors.end());
    return keep(flat);
}

void Call::after(std::function<void()> epilogue)
{
    epilogues_.push_back(std::move(epilogue));
}

void Call::add_span(std::unique_ptr<Span> span)
{
    if (span && (async_ || stream))
        flight().spans.push_back(std::move(span));
    else if (span)
        span_ = std::move(span);
}

void Call::add_results(at::TensorList results)
{
    if (async_)
        results_.insert(results_.end(), results.begin(), results.end());
}

void Call::add_receiver(int rank)
{
    flight().receivers.push_back(rank);
}

int *Call::source()
{
    return &flight().source;
}

void Call::on_wait(void *arg)
{
    auto *call = static_cast<Call *>(arg);
    if (!call->interruption_ && (call->interruption_ = python::check_signals()))
        call->team_->abort("it was interrupted by a signal");
}

tutti_call_t Call::prepare(tutti_request_t **request)
{
    tutti_call_t how =
        *TUTTI_CALL(.timeout = timeout, .scale = scale, .label = label, .on_wait = on_wait,
                    .on_wait_arg = this, .stack = stack.empty() ? nullptr : stack.c_str());
    how.memory = stream ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
    how.stream = stream ? stream->native_handle() : nullptr;
    how.flags = (stream ? TUTTI_ENQUEUE : 0) | (deferred ? TUTTI_PERSISTENT : 0);
    how.scale_at = device_scale;
    how.flags |= device_scale ? TUTTI_SCALE_ON_DEVICE : 0;
    arithmetic.apply_to(how);
    // As with Gloo, a message's time counts from the wait for it.
    if (is_message && !stream)
        how.flags |= TUTTI_OPEN_ENDED;
    if (async_ || flight_) {
        how.request = request;
        flight().attach(how, team_->watchdog, !is_message);
    } else if (stream) {
        how.on_done = on_unheld_done;
        how.on_done_arg = team_->watchdog.get();
        team_->watchdog->open_calls++;
    }
    return how;
}

void Call::conclude(tutti_status_t status, const tutti_call_t &how, tutti_request_t *request)
{
    if (request)
        flight_->accept(request);
    else if (how.request)
        flight_->retract();
    else if (how.on_done && status < 0)
        team_->watchdog->open_calls--;
    if (request && deferred)
        batch_.push_back(request);
    if (interruption_)
        std::rethrow_exception(interruption_);
    team_->check(status);
}

WorkPtr Call::finish(int rank, c10d::OpType type, uint64_t sequence)
{
    if (!batch_.empty())
        team_->check(tutti_start(batch_.data(), batch_.size(), nullptr));
    batch_.clear();
    if (async_ && !stream) {
        flight().epilogues = std::move(epilogues_);
    } else {
        for (const auto &epilogue : epilogues_)
            epilogue();
    }
    if (!async_) {
        kept_.clear(); // the stream's order protects them
        return nullptr;
    }
    flight().kept = std::move(kept_);
    std::shared_ptr<Flight> flight = std::move(flight_);
    flight->take_off();
    return c10::make_intrusive<Work>(rank, type, sequence, flight, std::move(results_), team_,
                                     stream);
}

} // namespace torch_tutti
