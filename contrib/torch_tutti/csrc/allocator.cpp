// FSDP2 asks for its buffers at every step, and fresh pages or a cudaMalloc would cost more than
// staging does. So freed blocks are kept. As in PyTorch's allocator, a block of CUDA memory is used
// again only on the stream that it was made for.
#include "allocator.hpp"

#include <c10/core/DeviceGuard.h>
#include <list>
#include <mutex>
#include <unistd.h>

#include "team.hpp"

namespace torch_tutti
{
namespace
{

constexpr size_t MAX_IDLE_BYTES = size_t{2} << 30;

struct Block {
    void *base;
    size_t bytes;
    c10::Stream stream;
    pid_t owner;
};

struct Cache {
    std::mutex lock;
    std::list<Block> idle; // newest first
    size_t bytes = 0;
};

Cache &cache()
{
    static auto *only = new Cache; // tensors may outlive static objects
    return *only;
}

void trim_cache(size_t max_bytes)
{
    std::list<Block> unwanted;
    {
        std::lock_guard guard(cache().lock);
        while (cache().bytes > max_bytes) {
            cache().bytes -= cache().idle.back().bytes;
            unwanted.splice(unwanted.end(), cache().idle, std::prev(cache().idle.end()));
        }
    }
    for (const Block &block : unwanted)
        tutti_free(block.base);
}

Block take_block(size_t bytes, c10::Stream stream)
{
    {
        std::lock_guard guard(cache().lock);
        for (auto block = cache().idle.begin(); block != cache().idle.end(); ++block)
            if (block->stream == stream && block->bytes >= bytes &&
                block->bytes <= bytes + bytes / 4 && block->owner == getpid()) {
                Block found = *block;
                cache().bytes -= found.bytes;
                cache().idle.erase(block);
                return found;
            }
    }
    Block block{nullptr, bytes, stream, getpid()};
    tutti_memory_t memory = stream.device().is_cpu() ? TUTTI_MEMORY_HOST : TUTTI_MEMORY_CUDA;
    Team team = any_team();
    if (tutti_alloc(team->handle, bytes, memory, &block.base) != TUTTI_OK) {
        empty_cache();
        TORCH_CHECK_WITH(OutOfMemoryError,
                         tutti_alloc(team->handle, bytes, memory, &block.base) == TUTTI_OK,
                         tutti_last_error());
    }
    return block;
}

// A forked child shares the pages with its parent, and may have inherited the lock held.
void give_block(const Block &block)
{
    if (block.owner != getpid())
        return;
    {
        std::lock_guard guard(cache().lock);
        cache().idle.push_front(block);
        cache().bytes += block.bytes;
    }
    trim_cache(MAX_IDLE_BYTES);
}

} // namespace

at::Tensor shared_empty(at::IntArrayRef shape, at::ScalarType type, at::Device device)
{
    TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), "Tutti has no memory on ", device);
    c10::impl::VirtualGuardImpl kind(device.type());
    device = device.is_cpu() ? at::kCPU : device.has_index() ? device : kind.getDevice();
    c10::DeviceGuard guard(device);
    at::TensorOptions options = at::dtype(type).device(device);
    if (device.is_cuda())
        at::empty({1}, options); // makes sure that the device has a context
    size_t bytes = at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(type));
    Block block = take_block(std::max<size_t>(bytes, 1), kind.getStream(device));
    return at::for_blob(block.base, shape)
        .deleter([block](void *) { give_block(block); })
        .options(options)
        .target_device(device)
        .make_tensor();
}

void empty_cache()
{
    trim_cache(0);
}

} // namespace torch_tutti

// For torch.cuda.MemPool, which does its own caching.

extern "C" __attribute__((visibility("default"))) void *torch_tutti_allocate(size_t bytes,
                                                                             int device, void *)
{
    c10::DeviceGuard guard(at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device)));
    void *base = nullptr;
    tutti_alloc(torch_tutti::any_team()->handle, bytes, TUTTI_MEMORY_CUDA, &base);
    return base;
}

extern "C" __attribute__((visibility("default"))) void torch_tutti_release(void *base, size_t, int,
                                                                           void *)
{
    tutti_free(base);
}
