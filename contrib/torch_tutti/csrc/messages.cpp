// Sends and receives.
#include "backend.hpp"

namespace torch_tutti
{

WorkPtr Backend::send(Tensors &tensors, int peer, int tag)
{
    return run({"send", c10d::OpType::SEND, tensors, tensors, c10d::kUnsetTimeout, true, peer},
               [&](Call &call) {
                   Data src = call.in(only(tensors));
                   call.add_receiver(peer);
                   call.post([&](tutti_team_t *team, How how) {
                       return tutti_send(team, src.base, src.count, src.type, peer, tag, how);
                   });
               });
}

WorkPtr Backend::recv(Tensors &tensors, int peer, int tag)
{
    bool any = peer == TUTTI_ANY_RANK;
    auto body = [&](Call &call) {
        if (any && call.stream) // Tutti would refuse it too, in the words of its C API
            raise_error("a receive into a CUDA tensor must name its sender; pass src=");
        Data dst = call.out(only(tensors));
        call.post([&](tutti_team_t *team, tutti_call_t *how) {
            how->source = call.source();
            *how->source = peer;
            return tutti_recv(team, dst.base, dst.count, dst.type, peer, tag, how);
        });
    };
    return run({any ? "recvAnySource" : "recv",
                any ? c10d::OpType::RECVANYSOURCE : c10d::OpType::RECV, tensors, tensors,
                c10d::kUnsetTimeout, true, peer},
               body);
}

WorkPtr Backend::recvAnysource(Tensors &tensors, int tag)
{
    return recv(tensors, TUTTI_ANY_RANK, tag);
}

} // namespace torch_tutti
