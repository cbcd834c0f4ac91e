// These call the driver by name, so that the backend builds without the CUDA Toolkit.
#include "streams.hpp"

#include <dlfcn.h>
#include <list>
#include <mutex>

namespace torch_tutti
{
namespace
{

constexpr unsigned CU_STREAM_NON_BLOCKING = 1;
constexpr int HIGH_PRIORITY = -1; // as PyTorch's

template <typename Function> Function *driver_function(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void *function = driver ? dlsym(driver, name) : nullptr;
    TORCH_CHECK(function, "Tutti needs NVIDIA's driver for CUDA tensors: ", dlerror());
    return reinterpret_cast<Function *>(function);
}

struct IdleStreams {
    std::mutex lock;
    std::list<std::pair<c10::Stream, bool>> streams; // with whether it has a high priority
};

IdleStreams &idle_streams()
{
    static auto *only = new IdleStreams; // groups may outlive static objects
    return *only;
}

c10::Stream take_stream(c10::Device device, bool is_high_priority)
{
    static auto *create =
        driver_function<int(void **, unsigned, int)>("cuStreamCreateWithPriority");
    std::lock_guard guard(idle_streams().lock);
    auto &streams = idle_streams().streams;
    for (auto idle = streams.begin(); idle != streams.end(); ++idle)
        if (idle->first.device() == device && idle->second == is_high_priority) {
            c10::Stream stream = idle->first;
            streams.erase(idle);
            return stream;
        }
    WithContext context(device);
    void *handle = nullptr;
    int result = create(&handle, CU_STREAM_NON_BLOCKING, is_high_priority ? HIGH_PRIORITY : 0);
    TORCH_CHECK(result == 0, "CUDA cannot make another stream (error ", result, ")");
    // PyTorch knows an external stream by its handle.
    c10::Stream stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
    TORCH_INTERNAL_ASSERT(stream.native_handle() == handle);
    return stream;
}

} // namespace

WithContext::WithContext(std::optional<c10::Device> device) : guard_(device)
{
    if (device)
        c10::Event(device->type())
            .record(c10::impl::VirtualGuardImpl(device->type()).getStream(*device));
}

OwnStream::OwnStream(c10::Device device, bool is_high_priority)
    : stream(take_stream(device, is_high_priority)), is_high_priority_(is_high_priority)
{
}

OwnStream::~OwnStream()
{
    std::lock_guard guard(idle_streams().lock);
    idle_streams().streams.emplace_back(stream, is_high_priority_);
}

StreamMark::StreamMark(c10::Stream stream) : stream_(stream)
{
    if (!stream.native_handle())
        return;
    event_ = std::make_shared<c10::Event>(stream.device_type());
    event_->record(stream);
}

void StreamMark::synchronize() const
{
    if (event_)
        event_->synchronize();
    else
        stream_.synchronize();
}

bool is_capturing(c10::Stream stream)
{
    static auto *ask = driver_function<int(void *, int *)>("cuStreamIsCapturing");
    int status = 0;
    return stream.native_handle() && ask(stream.native_handle(), &status) == 0 && status != 0;
}

} // namespace torch_tutti
