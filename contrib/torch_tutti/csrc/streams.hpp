// What the backend needs of CUDA beyond what PyTorch offers for any device.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <memory>

namespace torch_tutti
{

// Tutti learns a rank's GPU from the context of the thread that makes a team. PyTorch's guard alone
// gives a thread no context for device 0, and recording an event does, in a capture too.
class WithContext
{
  public:
    explicit WithContext(std::optional<c10::Device> device);

  private:
    c10::OptionalDeviceGuard guard_;
};

// A stream that nobody else has. PyTorch's pool hands out the same 32 in turn, so a receive that
// waits on one of those would hold up some other wait, or the program's own work.
class OwnStream
{
  public:
    OwnStream(c10::Device device, bool is_high_priority);
    OwnStream(const OwnStream &) = delete;
    // Keeps it for the next owner, since PyTorch's allocator may still refer to it.
    ~OwnStream();

    const c10::Stream stream;

  private:
    const bool is_high_priority_;
};

// The work that one of the program's streams has been given so far.
class StreamMark
{
  public:
    explicit StreamMark(c10::Stream stream);
    void synchronize() const;

  private:
    c10::Stream stream_;
    // The program may destroy a stream of its own. The default one stays, and needs no event.
    std::shared_ptr<c10::Event> event_;
};

bool is_capturing(c10::Stream stream);

} // namespace torch_tutti
